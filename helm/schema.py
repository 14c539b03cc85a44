"""Prints the chart's values.schema.json. Its `settings` come from the service's own definition.

Run: .venv/bin/python helm/schema.py > helm/shoal/values.schema.json
"""

import json
from typing import Any

from pydantic import TypeAdapter

from shoal.loadtest.tuning.results import VALUES_VERSION
from shoal.services.config.settings import MOST_RANKS, MOST_WORKERS, SET_BY_THE_CHART, Settings
from shoal.services.recipes.recipe import Recipe

Schema = dict[str, Any]


def fields(**properties: Schema) -> Schema:
    """Returns the schema of an object that may have only these properties."""
    return {"type": "object", "properties": properties, "additionalProperties": False}


def section(**properties: Schema) -> Schema:
    """Returns the schema of an object that must have all these properties.

    Helm removes a value that is set to null, and the templates need every one.
    """
    return fields(**properties) | {"required": list(properties)}


def integer(least: int, most: int) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def map_of(value: Schema) -> Schema:
    return {"type": "object", "additionalProperties": value}


def list_of(item: Schema) -> Schema:
    return {"type": "array", "items": item}


def text(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
OBJECT: Schema = {"type": "object"}
NAME = text("([a-z0-9][a-z0-9.-]*)?")
HOST = text(r"((\*\.)?[a-z0-9][a-z0-9.-]*)?")
KEY = text("[A-Za-z0-9_.-]+")
DEVICE = text("[a-z0-9.-]+/[A-Za-z0-9_.-]+")
SIZE = text(r"[0-9]+(\.[0-9]+)?[MGT]i?")
AMOUNT = text(r"[0-9]+(\.[0-9]+)?(m|k|Ki|[MGT]i?)?") | {"type": ["string", "number"], "minimum": 0}
AMOUNTS = map_of(AMOUNT) | {
    "propertyNames": text("cpu|memory|ephemeral-storage|hugepages-.+|.+/.+")
}
# How an amount may be written, by its name's suffix. The service takes a few more forms.
NUMBER = r"[0-9]+(\.[0-9]+)? ?"
WITH_UNIT = {
    "_mb_s": f"{NUMBER}[kKMGT]i?(B/s|bit/s|bps)",
    "_s": f"({NUMBER}(ms|s|m|min|h))+",
    "_gib": f"{NUMBER}[kKMGT]i?B?",
}
RESOURCES = fields(requests=AMOUNTS, limits=AMOUNTS)
VARIABLES = map_of({"type": ["string", "number", "boolean"]})
TOLERATION = fields(
    key=TEXT,
    operator={"enum": ["Exists", "Equal"]},
    value=TEXT,
    effect={"enum": ["NoSchedule", "PreferNoSchedule", "NoExecute"]},
    tolerationSeconds={"type": "integer"},
)
POD: dict[str, Schema] = {
    "resources": RESOURCES,
    "nodeSelector": map_of(TEXT),
    "tolerations": list_of(TOLERATION),
    "affinity": fields(nodeAffinity=OBJECT, podAffinity=OBJECT, podAntiAffinity=OBJECT),
    "podAnnotations": map_of(TEXT),
    "podLabels": map_of(TEXT),
    "priorityClassName": NAME,
    "serviceAccountName": NAME,
}


def workers(fewest: int) -> Schema:
    """Returns the schema of a pool of at least `fewest` workers."""
    return section(
        replicas=integer(fewest, MOST_WORKERS),
        tensorParallel=integer(1, MOST_RANKS),
        sharedMemory=SIZE,
        env=VARIABLES,
        **POD,
    )


def settings() -> Schema:
    """Returns the schema of the service's settings, less those that the chart sets itself."""
    schema = Settings.model_json_schema()
    schema = _inlined(schema, schema["$defs"])
    properties = {k: v for k, v in schema["properties"].items() if k not in SET_BY_THE_CHART}
    del properties["tenants"]["additionalProperties"]["required"]  # a key may come from the Secret
    properties["tenants"]["propertyNames"] = KEY
    properties["custom_recipes"]["additionalProperties"] = recipe()
    digest = text("[0-9A-Fa-f]{64}")
    hashes = digest | {"type": ["string", "array"], "items": digest, "minItems": 1}
    properties["tenants"]["additionalProperties"]["properties"]["key_sha256"] = hashes
    properties["admin_key_sha256"] = hashes
    for group in (properties, properties["tiers"]["additionalProperties"]["properties"]):
        for name in group:
            if ending := next((suffix for suffix in WITH_UNIT if name.endswith(suffix)), None):
                # `--set` passes a fraction as text.
                group[name] |= text(f"{NUMBER}|{WITH_UNIT[ending]}") | {
                    "type": ["number", "string"]
                }
    return fields(**properties)


def recipe() -> Schema:
    """Returns the schema of a custom recipe."""
    properties = _inlined(TypeAdapter(Recipe).json_schema(), {})["properties"]
    return fields(base=TEXT, **properties)


def _inlined(schema: Any, definitions: Schema) -> Any:
    """Resolves references, and drops null beside a type, so that Helm's messages are short."""
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        model = definitions[schema["$ref"].rpartition("/")[2]]
        # A model's description is its docstring, which is not written for the chart's users.
        return _inlined({k: v for k, v in model.items() if k != "description"}, definitions)
    if "anyOf" in schema:
        [kind] = [option for option in schema["anyOf"] if option != {"type": "null"}]
        return _inlined({k: v for k, v in schema.items() if k != "anyOf"} | kind, definitions)
    dropped = "title", "default", "format", "$defs"
    return {k: _inlined(v, definitions) for k, v in schema.items() if k not in dropped}


def values() -> Schema:
    """Returns the schema of the whole values file."""
    schema = section(
        version={"const": VALUES_VERSION},
        model=TEXT,
        revision=text("[A-Za-z0-9_./-]*"),
        extraVolumes=list_of(OBJECT),
        extraVolumeMounts=list_of(OBJECT),
        image=section(
            repository=text(r"(([^\s/@]+/)*[^\s/:@]+)?"),
            tag=text("[A-Za-z0-9_.:@-]*") | {"type": ["string", "integer"]},
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets=list_of(NAME),
        ),
        settings=settings(),
        gpuResource=DEVICE,
        runtimeClassName=NAME,
        prefill=workers(0),
        decode=workers(1),
        rdma=section(enabled=FLAG, resource=DEVICE, perRank=FLAG),
        head=section(sharedMemory=SIZE, env=VARIABLES, **POD),
        gateway=section(
            replicas=integer(1, 1024), maxUnavailable=integer(0, 1024), env=VARIABLES, **POD
        ),
        service=section(
            type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=map_of(TEXT)
        ),
        tls=section(secret=NAME, clientCaSecret=NAME, clientSecret=NAME),
        ingress=section(
            enabled=FLAG,
            className=NAME,
            host=HOST,
            annotations=map_of(TEXT),
            grpcHost=HOST,
            grpcAnnotations=map_of(TEXT),
            tlsSecret=NAME,
        ),
        route=section(enabled=FLAG, parentRefs=list_of(OBJECT), host=HOST, grpcHost=HOST),
        storage=section(
            shared=FLAG,
            accessMode={"enum": ["", "ReadWriteOnce", "ReadWriteMany"]},
            existingClaim=NAME,
            storageClass=NAME,
            size=SIZE,
        ),
        diskCache=section(volume=OBJECT),
        calibration=section(
            tensorParallel=integer(0, MOST_RANKS),
            resources=RESOURCES,
            textConfigMap=NAME,
            maxContext=integer(0, 2**24),
            thorough=FLAG,
            onCpu=FLAG,
            revision={"type": ["string", "integer"]},
            priorityClassName=NAME,
        ),
        requireApiKey=FLAG,
        existingSecret=NAME,
        hubToken=section(value=TEXT, existingSecret=NAME, key=KEY),
        redis=section(
            url=text("(rediss?://[^@ ]+|rediss?://[^:@ ]+@[^@ ]+)?"),  # with no password in it
            passwordSecret=NAME,
            passwordKey=KEY,
            image=text(r"\S+"),
            maxMemoryMb=integer(16, 2**20),
            **POD,
        ),
        env=VARIABLES,
        podSecurityContext=OBJECT,
        networkPolicy=section(enabled=FLAG, gatewayFrom=list_of(OBJECT)),
        monitoring=section(serviceMonitor=FLAG, alerts=FLAG, dashboard=FLAG, labels=map_of(TEXT)),
        loadTest=section(
            enabled=FLAG, args=list_of(TEXT), traceConfigMap=NAME, resources=RESOURCES
        ),
    )
    schema["properties"]["global"] = OBJECT  # Helm adds it to a chart that is a dependency
    return {"$schema": "http://json-schema.org/draft-07/schema#", **schema}


if __name__ == "__main__":
    print(json.dumps(values(), indent=1))
