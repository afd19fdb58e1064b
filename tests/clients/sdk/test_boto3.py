"""boto3 clients against moto on loopback, behind a WSGI layer that injects faults."""

import io
import json
import struct
import threading
import zlib
from contextlib import suppress

import pytest
from botocore import exceptions
from botocore.config import Config
from botocore.response import StreamingBody
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server

import seawall
from tests.support.clients import aws_session

ITEM = {"TableName": "charges", "Item": {"id": {"S": "1"}}}
KEY = {"TableName": "charges", "Key": {"id": {"S": "1"}}}
OBJECT, CONTENT = {"Bucket": "bucket", "Key": "key"}, b"0123456789" * 100


class QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


class Aws:
    """Each request takes the next function of `script` as its application, and then moto."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.server = make_server("127.0.0.1", 0, self, True, request_handler=QuietHandler)
        self.release = threading.Event()
        self.reset()
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.release.set()
        self.script, self.requests, self.release = [], [], threading.Event()

    def __call__(self, environ, start_response):
        stream, length = environ["wsgi.input"], environ.get("CONTENT_LENGTH")
        self.requests.append(body := stream.read(int(length or 0)))
        environ["wsgi.input"] = io.BytesIO(body)
        return (self.script.pop(0) if self.script else self.moto)(environ, start_response)

    def client(self, service, mode="legacy", attempts=3, **config):
        retries = {"mode": mode, "total_max_attempts": attempts}
        return aws_session().client(
            service,
            endpoint_url=f"http://127.0.0.1:{self.server.port}",
            config=Config(retries=retries, proxies={}, **config),
        )

    def hang(self, environ, start_response):
        self.release.wait(60)
        return reply(500)(environ, start_response)


def reply(status, body=b"{}", **headers):
    def application(environ, start_response):
        fields = {"Content-Length": str(len(body))}
        fields |= {name.replace("_", "-"): value for name, value in headers.items()}
        start_response(f"{status} Status", list(fields.items()))
        return [body]

    return application


def error(status, code):
    return reply(status, json.dumps({"__type": code, "message": "No"}).encode())


def event(kind, payload, message_type="event"):
    """One message of AWS's event stream encoding."""
    fields = {":message-type": message_type, f":{message_type}-type": kind}
    headers = b"".join(
        struct.pack("!B", len(name)) + name.encode() + struct.pack("!BH", 7, len(it)) + it.encode()
        for name, it in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack("!II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack("!I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack("!I", zlib.crc32(message))


@pytest.fixture(scope="module")
def _aws():
    aws = Aws()
    aws.client("dynamodb").create_table(
        TableName="charges",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    aws.client("s3").create_bucket(Bucket="bucket")
    aws.client("s3").put_object(**OBJECT, Body=CONTENT)
    yield aws
    aws.reset()
    aws.server.shutdown()


@pytest.fixture
def aws(_aws):
    _aws.reset()
    return _aws


@pytest.fixture
def own_aws():
    """For a test whose client stops waiting. Its request may arrive during the next test."""
    yield (aws := Aws())
    aws.reset()
    aws.server.shutdown()


def protect(client, *policies, **options):
    return seawall.clients.protect(client, seawall.Pipeline(*policies), **options)


@pytest.mark.parametrize("mode", ["legacy", "standard", "adaptive"])
def test_attempts_do_not_multiply(aws, retry, mode):
    table = protect(aws.client("dynamodb", mode, attempts=5), retry)
    aws.script = [error(500, "InternalServerError")] * 9

    with pytest.raises(table.exceptions.InternalServerError):
        table.put_item(**ITEM)
    assert len(aws.requests) == 3


def test_throttling_is_retried_and_a_definite_answer_is_not(aws, retry, breaker, outcomes):
    table = protect(aws.client("dynamodb"), retry, breaker)
    aws.script = [error(400, "ProvisionedThroughputExceededException")]
    table.put_item(**ITEM)
    assert table.get_item(**KEY)["Item"] == ITEM["Item"]

    with pytest.raises(table.exceptions.ConditionalCheckFailedException):
        table.put_item(**ITEM, ConditionExpression="attribute_not_exists(id)")
    assert (len(aws.requests), outcomes()) == (4, (3, 1))


def test_an_error_that_only_botocores_rules_know_is_retried(aws):
    policies = seawall.standard("aws", retry={"wait_duration": "1ms"})
    table = seawall.clients.protect(aws.client("dynamodb", "standard"), policies)
    s3 = seawall.clients.protect(aws.client("s3", "legacy"), policies)

    aws.script = [error(409, "ReplicatedWriteConflictException")]
    table.put_item(**ITEM)
    aws.script = [reply(400, b"<Error><Code>BadDigest</Code></Error>")]
    s3.put_object(**OBJECT, Body=CONTENT)

    assert len(aws.requests) == 4


def test_a_damaged_reply_from_dynamodb_is_retried(aws, retry):
    table = protect(aws.client("dynamodb"), retry)
    aws.script = [reply(200, b'{"Item": {"id": {"S": "damaged"}}}', x_amz_crc32="1")]

    assert "damaged" not in str(table.get_item(**KEY))
    assert len(aws.requests) == 2


@pytest.mark.parametrize(
    ("operation", "params", "is_repeated"),
    [
        ("put_item", ITEM, False),
        ("put_item", {**ITEM, "ConditionExpression": "attribute_not_exists(other_id)"}, True),
        ("transact_write_items", {"TransactItems": [{"Put": ITEM}]}, True),
        ("get_item", KEY, True),
    ],
    ids=["write", "precondition", "token", "read"],
)
@pytest.mark.parametrize("limit", ["client", "time limiter", "gateway"])
def test_a_timed_out_write_is_repeated_only_if_that_is_safe(
    own_aws, operation, params, is_repeated, limit
):
    aws, retry = own_aws, seawall.Retry("aws", wait_duration=0, max_attempts=2)
    client = aws.client("dynamodb", read_timeout=0.05 if limit == "client" else 60)
    timed = [seawall.TimeLimiter("aws", timeout_duration="50ms")] * (limit == "time limiter")
    attempts = []
    retry.subscribe(attempts.append, seawall.events.RetryScheduled)
    aws.script = [reply(504) if limit == "gateway" else aws.hang] * 2

    with pytest.raises((exceptions.ReadTimeoutError, exceptions.ClientError, TimeoutError)):
        getattr(protect(client, retry, *timed), operation)(**params)
    # On a busy machine the first attempt can time out before it is sent.
    assert len(attempts) == 1 if is_repeated else len(aws.requests) <= 1


def test_every_attempt_has_the_same_idempotency_token(aws, retry):
    table = protect(aws.client("dynamodb"), retry)
    aws.script = [error(500, "InternalServerError")]
    for _ in range(2):
        table.transact_write_items(TransactItems=[{"Put": ITEM}])

    first, second, other = (json.loads(each)["ClientRequestToken"] for each in aws.requests)
    assert first == second != other


def test_the_deadline_is_the_sockets_timeout(own_aws):
    aws = own_aws
    limit = seawall.TimeLimiter("aws", timeout_duration="50ms", inline=True)
    aws.script = [aws.hang]

    with pytest.raises(seawall.TimeLimitExceeded):
        protect(aws.client("dynamodb", read_timeout=600), limit).get_item(**KEY)


def test_rejections_and_invalid_parameters_are_not_recorded(aws, retry, breaker, outcomes):
    table = protect(aws.client("dynamodb"), retry, breaker)
    with pytest.raises(exceptions.ParamValidationError):
        table.put_item(TableName="charges")
    assert outcomes() == (0, 0)

    breaker.transition_to("open")
    with pytest.raises(seawall.CallNotPermitted):
        list(table.get_paginator("scan").paginate(TableName="charges"))
    assert aws.requests == []


def test_an_upload_is_rewound_for_each_attempt(aws, retry):
    s3 = protect(aws.client("s3"), retry)
    for upload in (
        lambda file: s3.put_object(**OBJECT, Body=file),
        lambda file: s3.upload_fileobj(file, *OBJECT.values()),
    ):
        aws.reset()
        aws.script = [reply(503)]
        upload(io.BytesIO(CONTENT))
        assert aws.requests == [CONTENT] * 2


def read_in_a_block(body):
    with body as raw:
        return raw.read()


READERS = {
    "read": lambda body: body.read(),
    "exact size": lambda body: body.read(len(CONTENT)) + body.read(1),
    "chunks": lambda body: b"".join(body.iter_chunks(300)),
    "with": read_in_a_block,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_a_download_holds_its_permits_until_it_is_read(
    aws, retry, breaker, bulkhead, is_held, outcomes, read
):
    s3 = protect(aws.client("s3"), retry, breaker, bulkhead)
    aws.script = [reply(503)]
    body = s3.get_object(**OBJECT)["Body"]

    assert isinstance(body, StreamingBody)
    assert is_held()
    assert read(body) == CONTENT
    assert (is_held(), outcomes()) == (False, (1, 1))
    assert retry.metrics.successful_calls_with_retry == 1


@pytest.mark.parametrize("read", ["read", "chunks"])
def test_a_download_that_breaks_is_a_failure(aws, retry, breaker, outcomes, read):
    aws.script = [reply(200, b"half", Content_Length="8")]
    body = protect(aws.client("s3"), retry, breaker).get_object(**OBJECT)["Body"]

    with pytest.raises(exceptions.BotoCoreError):
        READERS[read](body)
    assert (len(aws.requests), outcomes()) == (1, (0, 1))


def test_a_download_that_is_closed_or_dropped_releases_its_permits(aws, bulkhead, is_held):
    s3 = protect(aws.client("s3"), bulkhead)
    kept = s3.get_object(**OBJECT)
    kept["Body"].close()
    assert not is_held()

    assert s3.get_object(**OBJECT)["ContentLength"] == len(CONTENT)
    assert not is_held()


def test_bedrock_streams_are_guarded_and_settle_their_tokens(
    aws, retry, breaker, bulkhead, is_held, outcomes, clock
):
    tokens = seawall.RateLimiter("t", limit_for_period=900, limit_refresh_period="1m", clock=clock)
    bedrock = protect(aws.client("bedrock-runtime"), retry, breaker, bulkhead, tokens=tokens)
    request = {"modelId": "model", "messages": [], "inferenceConfig": {"maxTokens": 100}}
    usage = {"usage": {"inputTokens": 7, "outputTokens": 13, "totalTokens": 20}}
    start = event("messageStart", {"role": "assistant"})
    throttled = event("throttlingException", {"message": "No"}, "exception")
    bodies = [json.dumps(usage).encode(), throttled, start + event("metadata", usage)]
    aws.script = [reply(200, each) for each in (*bodies, start + throttled)]

    bedrock.converse(**request)
    stream = bedrock.converse_stream(**request)["stream"]
    assert is_held()
    assert [next(iter(each)) for each in stream] == ["messageStart", "metadata"]
    assert (tokens.metrics.available_permissions, outcomes()) == (860, (2, 1))

    with suppress(exceptions.EventStreamError):
        list(bedrock.converse_stream(**request)["stream"])
    assert (len(aws.requests), outcomes(), is_held()) == (4, (2, 2), False)


@pytest.mark.parametrize("keyword", ["tokens", "budget"])
def test_bedrock_is_charged_its_usage_until_no_tokens_are_left(aws, retry, clock, keyword):
    settings = {"limit_refresh_period": "1m", "timeout_duration": 0, "clock": clock}
    limiter = seawall.RateLimiter("t", limit_for_period=900, **settings)
    bedrock = protect(aws.client("bedrock-runtime"), retry, **{keyword: limiter})
    aws.script = [reply(200, json.dumps({"usage": {"totalTokens": 20}}).encode())]

    bedrock.converse(modelId="model", messages=[])
    assert limiter.metrics.available_permissions == 880
    with pytest.raises(seawall.RequestNotPermitted):
        bedrock.converse(modelId="model", messages=[])


def test_tokens_are_refused_for_a_service_that_has_none(aws):
    tokens = seawall.RateLimiter("tokens", limit_refresh_period="1m")

    with pytest.raises(seawall.ConfigError, match="s3 has no tokens"):
        seawall.clients.protect(aws.client("s3"), tokens=tokens)
