{{- $hosts := int (include "engine.slice" . | fromYaml).hosts -}}
{{- /* A rollout frees a replica's hardware before it starts the new one, so it needs none to spare. */ -}}
{{- $rollout := dict "maxSurge" 0 "maxUnavailable" 1 | toJson -}}
{{- if eq $hosts 1 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add .Values.startupSeconds 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ $rollout }}
  selector:
    matchLabels: {{- include "engine.leaders" . | nindent 6 }}
  template: {{- include "engine.pod" (list . "leader") | nindent 4 }}
{{- else }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ include "engine.name" . }}
  labels: {{- include "engine.labels" . | nindent 4 }}
  annotations:
    # A slice of several hosts is one node pool, and a group must have one to itself.
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated # The leader is not ready until its followers are.
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {{ $rollout }}
  leaderWorkerTemplate:
    size: {{ $hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "engine.pod" (list . "leader") | nindent 6 }}
    workerTemplate: {{- include "engine.pod" (list . "follower") | nindent 6 }}
{{- end }}
