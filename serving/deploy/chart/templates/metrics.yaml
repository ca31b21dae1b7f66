{{- if .Values.metrics.podMonitoring }}
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "engine.leaders" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if .Values.tls.secretName }}
      scheme: https
      tls: {insecureSkipVerify: true} # It scrapes a pod's address, which no certificate names.
      {{- end }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
{{- $isOneHost := eq (int (include "engine.slice" . | fromYaml).hosts) 1 }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: {{ ternary "apps/v1" "leaderworkerset.x-k8s.io/v1" $isOneHost }}
    kind: {{ ternary "Deployment" "LeaderWorkerSet" $isOneHost }}
    name: {{ include "engine.name" . }}
  minReplicas: {{ .Values.autoscaling.minReplicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric:
          name: prometheus.googleapis.com|vllm:num_requests_waiting|gauge
        target:
          type: AverageValue
          averageValue: {{ quote .Values.autoscaling.queueDepth }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900 # A replica takes minutes to come back.
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
