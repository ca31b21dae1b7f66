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
    {{- if (.Values.inferencePool).endpointPicker }}
    - matches:
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/chat/completions}
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: {{ include "engine.name" . }}}]
    {{- end }}
    # Not /metrics, which has no key.
    - matches:
        {{- range list "v1" "v2" "score" "rerank" "classify" "pooling" "tokenize" "detokenize" }}
        - path: {type: PathPrefix, value: /{{ . }}}
        {{- end }}
      backendRefs: [{name: {{ $service }}, port: 8000}]
{{- $backends := dict .Release.Name (dict "group" "" "kind" "Service" "name" (trimAll "\"" $service)) }}
{{- if (.Values.inferencePool).endpointPicker }}
{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" .Release.Name }}
{{- $backends = set $backends (printf "%s-pool" .Release.Name) $pool }}
{{- end }}
{{- range $name, $target := $backends }}
---
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  name: {{ quote $name }}
  labels: {{- include "engine.labels" $ | nindent 4 }}
spec:
  targetRef: {{ toJson $target }}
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
  name: {{ quote $name }}
  labels: {{- include "engine.labels" $ | nindent 4 }}
spec:
  targetRef: {{ toJson $target }}
  default:
    timeoutSec: {{ $.Values.gateway.timeoutSeconds }}
    connectionDraining:
      drainingTimeoutSec: {{ add $.Values.drainSeconds 10 }}
{{- end }}
{{- end }}
