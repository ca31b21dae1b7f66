{{- if (.Values.inferencePool).endpointPicker }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "engine.leaders" . | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ quote .Values.inferencePool.endpointPicker }}
    port: {number: {{ .Values.inferencePool.port | default 9002 }}}
    failureMode: {{ .Values.inferencePool.failureMode | default "FailOpen" }}
{{- end }}
