"""Schemas for the chart's custom resources, whose definitions are in no Python package.

Each restates its project's definition for the fields that the chart uses, and refuses any other.
The sources are kubernetes-sigs' lws, gateway-api and gateway-api-inference-extension, and
GoogleCloudPlatform's prometheus-engine and gke-gateway-api.
"""

import jsonschema


def fields(*required, **properties):
    closed = {"type": "object", "additionalProperties": False}
    return {**closed, "required": [*required], "properties": properties}


def items(schema, most, least=0):
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


def integer(least=0, most=2**31 - 1):
    return {"type": "integer", "minimum": least, "maximum": most}


def text(pattern="", most=253):
    return {"type": "string", "pattern": pattern, "maxLength": most}


def one_of(*values):
    return {"enum": [*values]}


PORT, NAME, NUMBER_OR_TEXT = integer(1, 65535), text("."), {"type": ["integer", "string"]}
DNS_LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
LABELS = {"type": "object", "additionalProperties": text(r"^(\w([-\w.]*\w)?)?$", 63)}
SELECTOR = fields("matchLabels", matchLabels=LABELS)
POD = {"type": "object"}  # Kubernetes' own schema checks it.
TARGET = fields("group", "kind", "name", group=text(), kind=NAME, name=NAME)
PORT_NUMBER = fields("number", number=PORT)

SPECS = {
    "leaderworkerset.x-k8s.io/v1 LeaderWorkerSet": fields(
        "leaderWorkerTemplate",
        replicas=integer(0, 1_000_000),
        startupPolicy=one_of("LeaderCreated", "LeaderReady"),
        rolloutStrategy=fields(
            "type",
            type=one_of("RollingUpdate"),
            rollingUpdateConfiguration=fields(
                maxSurge=NUMBER_OR_TEXT, maxUnavailable=NUMBER_OR_TEXT
            ),
        ),
        leaderWorkerTemplate=fields(
            "workerTemplate",
            size=integer(1),
            restartPolicy=one_of("RecreateGroupOnPodRestart", "RecreateGroupAfterStart", "None"),
            leaderTemplate=POD,
            workerTemplate=POD,
        ),
    ),
    "inference.networking.k8s.io/v1 InferencePool": fields(
        *("selector", "targetPorts", "endpointPickerRef"),
        selector=SELECTOR,
        targetPorts=items(PORT_NUMBER, 8, least=1),
        endpointPickerRef=fields(
            "name", "port", name=NAME, port=PORT_NUMBER, failureMode=one_of("FailOpen", "FailClose")
        ),
    ),
    "monitoring.googleapis.com/v1 PodMonitoring": fields(
        *("selector", "endpoints"),
        selector=SELECTOR,
        endpoints=items(
            fields(
                *("port", "interval"),
                port=NUMBER_OR_TEXT,
                interval=text(r"^\d+(ms|[smh])$"),
                path=text(),
                scheme=one_of("http", "https"),
                tls=fields(insecureSkipVerify={"type": "boolean"}),
            ),
            10,
            least=1,
        ),
    ),
    "gateway.networking.k8s.io/v1 HTTPRoute": fields(
        parentRefs=items(fields("name", name=NAME, namespace=text(f"^{DNS_LABEL}$", 63)), 32),
        hostnames=items(text(rf"^(\*\.)?{DNS_LABEL}(\.{DNS_LABEL})*$"), 16),
        rules=items(
            fields(
                matches=items(
                    fields(path=fields(type=one_of("Exact", "PathPrefix"), value=text("^/"))), 8
                ),
                backendRefs=items(
                    fields("name", group=text(), kind=NAME, name=NAME, port=PORT), 16
                ),
            ),
            16,
        ),
    ),
    "networking.gke.io/v1 HealthCheckPolicy": fields(
        "targetRef",
        targetRef=TARGET,
        default=fields(
            checkIntervalSec=integer(1, 300),
            timeoutSec=integer(1, 300),
            config=fields(
                type=one_of("GRPC"),
                grpcHealthCheck=fields(portSpecification=one_of("USE_FIXED_PORT"), port=PORT),
            ),
        ),
    ),
    "networking.gke.io/v1 GCPBackendPolicy": fields(
        "targetRef",
        targetRef=TARGET,
        default=fields(
            timeoutSec=integer(1), connectionDraining=fields(drainingTimeoutSec=integer(0, 3600))
        ),
    ),
}


def spec_schema(document):
    """None for one of Kubernetes' own kinds."""
    return SPECS.get(f"{document['apiVersion']} {document['kind']}")


def validate(document):
    jsonschema.validate(document["spec"], spec_schema(document))
