"""`shoal serve` as a security review would have it: TLS, keys, JSON logs and traces."""

import json

import openai
import pytest

from shoal.services.config.authentication import key_digest
from support.certificates import Authority
from support.collector import collecting
from support.processes import serving, shoal
from support.services import wait_until

TRACE, PARENT = "ab" * 16, "cd" * 8
PRIVATE, KEY = "heliotrope", "sk-marzipan"


def test_one_trace_and_one_id_follow_a_request_and_neither_has_its_text(tiny, tmp_path):
    authority, config, log = Authority(tmp_path), tmp_path / "shoal.yaml", tmp_path / "log"
    cert, key = authority.issue("server")
    settings = f"recipes: [exact]\nhandoff: always\ntls_cert: {cert}\ntls_key: {key}\n"
    config.write_text(settings + f"tenants: {{acme: {{key_sha256: {key_digest('first')}}}}}")
    variables = {"SHOAL_ADMIN_KEY": "admin", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    with collecting() as collector, log.open("w") as errors:
        flags = f"--config={config}", "--log-format=json", f"--otlp-endpoint={collector.url}"
        with serving(tiny.name, *flags, variables=variables, stderr=errors, wrapper=()) as service:
            config.write_text(config.read_text().replace(key_digest("first"), key_digest(KEY)))
            wait_until(lambda: "the keys have been read again" in log.read_text())
            trusting = openai.DefaultHttpxClient(verify=authority.client().for_http())
            sdk = openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY, http_client=trusting)
            headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "X-Request-ID": "order-7"}
            reply = sdk.completions.create(model="", prompt=PRIVATE * 200, extra_headers=headers)
            with pytest.raises(openai.BadRequestError, match=PRIVATE):
                sdk.completions.create(
                    model="", prompt="a", extra_body={"guided_regex": f"({PRIVATE}"}
                )
            trust = f"--http-port={service.http_port}", f"--tls-ca={authority.ca}"
            assert "decode" in shoal("status", *trust, variables=variables).stdout
            refusal = shoal("status", *trust).stderr
            assert "admin key is needed" in refusal
            assert "$SHOAL_ADMIN_KEY" in refusal
            wait_until(lambda: len(collector.spans) == 7)

    spans = {part: span for part, span in collector.spans if span.trace_id.hex() == TRACE}
    parts = {span.span_id.hex(): part for part, span in spans.items()} | {PARENT: "the client"}
    assert {part: parts[span.parent_span_id.hex()] for part, span in spans.items()} == {
        "shoal-gateway": "the client",
        "shoal-scheduler": "shoal-gateway",
        "shoal-decode": "shoal-gateway",
        "shoal-prefill": "shoal-decode",
    }
    assert all("order-7" in str(span) for span in spans.values())
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    served, refused = (line for line in lines if line["message"] == "request")
    assert served["request_id"] == reply.shoal["request_id"] == reply._request_id == "order-7"
    assert (served["trace_id"], served["tenant"], served["outcome"]) == (TRACE, "acme", "ok")
    assert refused["outcome"] == "InvalidRequestError"
    for private in (PRIVATE, KEY, key_digest(KEY), reply.choices[0].text):
        assert private not in f"{lines}{collector.spans}"
