{{- if .Values.gateway.name }}
{{- $service := include "engine.service" . }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  parentRefs:
    - name: {{ quote .Values.gateway.name }}
      namespace: {{ .Values.gateway.namespace | default .Release.Namespace | quote }}
  {{- with .Values.gateway.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range list "jax_engine.v1.Inference" "vllm.grpc.engine.VllmEngine" "grpc.health.v1.Health" "grpc.reflection.v1alpha.ServerReflection" "grpc.reflection.v1.ServerReflection" }}
        - path: {type: PathPrefix, value: /{{ . }}}
        {{- end }}
      backendRefs: [{name: {{ $service }}, port: 50051}]
    # Not /metrics, which has no key.
    - matches:
        {{- range list "v1" "v2" "score" "rerank" "classify" "pooling" "tokenize" "detokenize" }}
        - path: {type: PathPrefix, value: /{{ . }}}
        {{- end }}
      backendRefs: [{name: {{ $service }}, port: 8000}]
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $service }}}
  default:
    checkIntervalSec: 5
    timeoutSec: 5
    config:
      type: GRPC
      grpcHealthCheck: {portSpecification: USE_FIXED_PORT, port: 50052}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  targetRef: {group: "", kind: Service, name: {{ $service }}}
  default:
    timeoutSec: {{ .Values.gateway.timeoutSeconds }}
    connectionDraining:
      drainingTimeoutSec: {{ add .Values.drainSeconds 10 }}
{{- end }}
