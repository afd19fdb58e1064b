"""What an AWS operation's model and parameters say about repeating it, and about its tokens."""

import re
from collections.abc import Mapping
from typing import Any

from seawall.clients.sdk.request import Usage
from seawall.clients.sdk.tokens import DEFAULT_OUTPUT_TOKENS, count_in, input_tokens

# Most services send every operation as a POST, so only its name shows that it reads.
_READ = re.compile(
    r"(Batch|Transact|Admin)?(Get|List|Describe|Head|Query|Scan|Search|Select|Lookup)(?![a-z])"
)
# These store nothing that a late copy could duplicate or overwrite with other data.
_HARMLESS = {
    "bedrock-runtime": re.compile(r"Converse|InvokeModel|CountTokens|ApplyGuardrail"),
    "kms": re.compile(r"Decrypt|Encrypt|ReEncrypt|Generate|Sign|Verify"),
    "s3": re.compile(r"UploadPart"),
    "sqs": re.compile(r"ReceiveMessage|DeleteMessage"),
    "sts": re.compile(r"AssumeRole"),
}
# A service carries out a request with one of these at most once, or only on the expected state.
_TOKENS_AND_PRECONDITIONS = (
    "CallerReference",
    "ClientRequestToken",
    "ClientToken",
    "ConditionExpression",
    "Expected",
    "IdempotencyToken",
    "IfMatch",
    "IfNoneMatch",
    "MessageDeduplicationId",
    "RevisionId",
    "clientRequestToken",
    "clientToken",
    "idempotencyToken",
)
_BATCH_ENTRIES = ("Entries", "PublishBatchRequestEntries")


def is_read(model: Any) -> bool:
    """Whether the operation changes nothing."""
    return model.http.get("method") in ("GET", "HEAD") or _READ.match(model.name) is not None


def is_safe_to_repeat(model: Any, params: Mapping[str, Any]) -> bool:
    """Whether a second copy is harmless even if the first one takes effect after it."""
    if is_read(model) or model.idempotent_members or _has_token(params):
        return True
    harmless = _HARMLESS.get(model.service_model.service_name)
    if harmless is not None and harmless.match(model.name):
        return True
    entries = next((params[name] for name in _BATCH_ENTRIES if name in params), None)
    return isinstance(entries, list | tuple) and all(map(_has_token, entries))


def _has_token(params: object) -> bool:
    if not isinstance(params, Mapping) or params.get("IfMatch") == "*":
        return False
    return any(params.get(name) for name in _TOKENS_AND_PRECONDITIONS)


def estimate(operation: str, params: Mapping[str, Any]) -> int | None:
    """Return the most tokens that a call of Bedrock's Converse API is likely to use."""
    if operation not in ("Converse", "ConverseStream"):
        return None
    output = count_in(params.get("inferenceConfig"), "maxTokens") or DEFAULT_OUTPUT_TOKENS
    return input_tokens(params) + output


def record_usage(reply: Mapping[str, Any], usage: Usage) -> bool:
    """Record the tokens in a reply of Converse, or in an event of its stream. Returns true."""
    if (tokens := count_in(reply.get("metadata", reply).get("usage"), "totalTokens")) is not None:
        usage.tokens = tokens
    return True
