"""The adapters for SDK clients: openai, anthropic, boto3 and gRPC.

An SDK's call is guarded above its HTTP client, where errors and results have the SDK's own types.
Each adapter has `install(client, protection, library)`, and a subclass of `SdkCall`.
"""
