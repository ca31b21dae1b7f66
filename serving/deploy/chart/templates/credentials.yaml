{{- if not (.Values.serviceAccount).name }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{- end }}
{{- if or .Values.hubToken.value .Values.apiKey.value }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
data:
  {{- range $name := list "hubToken" "apiKey" }}
  {{- with (get $.Values $name).value }}
  {{ $name }}: {{ b64enc . | quote }}
  {{- end }}
  {{- end }}
{{- end }}
