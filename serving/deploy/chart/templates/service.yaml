apiVersion: v1
kind: Service
metadata:
  name: {{ include "engine.service" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "engine.leaders" . | nindent 4 }}
  ports:
    - name: http
      port: 8000
      targetPort: http
      appProtocol: {{ if .Values.tls.secretName }}HTTPS{{ else }}HTTP{{ end }}
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ if .Values.tls.secretName }}HTTP2{{ else }}kubernetes.io/h2c{{ end }}
