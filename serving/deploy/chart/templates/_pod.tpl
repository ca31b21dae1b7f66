{{/* A pod template. It takes a list: the chart's context, and "leader" or "follower". */}}
{{- define "engine.pod" -}}
{{- $role := index . 1 -}}
{{- with index . 0 -}}
{{- $values := .Values -}}
{{- $slice := include "engine.slice" . | fromYaml -}}
{{- $chip := get (dict "tpu" "google.com/tpu" "cuda" "nvidia.com/gpu") $slice.target -}}
{{- /* Load balancers go on sending for a moment after a pod is told to stop. */ -}}
{{- $lingerSeconds := 10 -}}
metadata:
  labels:
    {{- include "engine.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ $role }}
  {{- $notes := dict "checksum/secrets" (list $values.hubToken $values.apiKey | toJson | sha256sum) }}
  {{- if $values.cache.bucket }}
  {{- $notes = set $notes "gke-gcsfuse/volumes" "true" }}
  {{- end }}
  {{- if eq $role "leader" }}
  {{- $scheme := ternary "http" "https" (empty $values.tls.secretName) }}
  {{- $notes = merge $notes (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8000" "prometheus.io/scheme" $scheme) }}
  {{- end }}
  annotations: {{ include "engine.overridden" (list $notes $values.podAnnotations) }}
spec:
  serviceAccountName: {{ include "engine.serviceAccount" . }}
  {{- with $values.imagePullSecrets }}
  imagePullSecrets: {{ toJson . }}
  {{- end }}
  {{- with $values.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $lingerSeconds $values.drainSeconds 20 }}
  {{- $user := dict "runAsNonRoot" true "runAsUser" 10001 "runAsGroup" 10001 "fsGroup" 10001 "fsGroupChangePolicy" "OnRootMismatch" }}
  {{- $user = include "engine.overridden" (list $user $values.podSecurityContext) | fromJson }}
  securityContext: {{ toJson $user }}
  nodeSelector:
    kubernetes.io/os: linux
    {{- if eq $slice.target "tpu" }}
    cloud.google.com/gke-tpu-accelerator: {{ $slice.label }}
    cloud.google.com/gke-tpu-topology: {{ $slice.topology | quote }}
    {{- else if eq $slice.target "cuda" }}
    cloud.google.com/gke-accelerator: {{ $slice.label }}
    {{- end }}
    {{- with $values.placementPolicy }}
    cloud.google.com/placement-policy-name: {{ quote . }}
    {{- end }}
    {{- range $label, $value := $values.nodeSelector }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
  tolerations:
    {{- if $chip }}
    - {key: {{ $chip }}, operator: Exists, effect: NoSchedule}
    {{- end }}
    {{- range $values.tolerations }}
    - {{ toJson . }}
    {{- end }}
  containers:
    - name: engine
      {{- $tag := $values.image.tag | default (printf "%s-%s" .Chart.AppVersion $slice.target) }}
      image: {{ printf "%s:%s" $values.image.repository $tag | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      args:
        {{- include "engine.args" . | nindent 8 }}
      env:
        {{- /* File locks do not hold in a bucket, so the hosts cannot all download into it. */}}
        - {name: HF_HOME, value: {{ ternary "/cache" "/downloads" (empty $values.cache.bucket) }}/huggingface}
        - {name: TMPDIR, value: /downloads}
        {{- /* The engine's own cache needs a private folder, which a bucket is not. */}}
        - {name: JAX_ENGINE_CACHE_DIR, value: ""}
        - {name: JAX_COMPILATION_CACHE_DIR, value: /cache/compiled}
        {{- range $variable, $name := dict "HF_TOKEN" "hubToken" "JAX_ENGINE_API_KEY" "apiKey" }}
        {{- $secret := get $values $name }}
        {{- if and (or $secret.secretName $secret.value) (or (eq $role "leader") (eq $name "hubToken")) }}
        - name: {{ $variable }}
          valueFrom:
            secretKeyRef:
              name: {{ $secret.secretName | default (index $ 0).Release.Name | quote }}
              key: {{ ternary $name $secret.key (empty $secret.secretName) | quote }}
        {{- end }}
        {{- end }}
        {{- if gt (int $slice.hosts) 1 }}
        - name: JAX_ENGINE_GROUP_SECRET
          valueFrom:
            secretKeyRef: {{- include "engine.groupSecret" . | nindent 14 }}
        {{- end }}
        {{- range $values.env }}
        - {{ toJson . }}
        {{- end }}
      ports:
        - {name: probes, containerPort: 50052}
        {{- if eq $slice.target "tpu" }}
        - {name: tpu-metrics, containerPort: 8431}
        {{- end }}
        {{- if eq $role "leader" }}
        - {name: http, containerPort: 8000}
        - {name: grpc, containerPort: 50051}
        {{- end }}
      {{- $resources := deepCopy $values.resources }}
      {{- if $chip }}
      {{- $chips := dict $chip (int $slice.chips) }}
      {{- $resources = mergeOverwrite $resources (dict "requests" $chips "limits" $chips) }}
      {{- end }}
      resources: {{ toJson $resources }}
      # This port has neither TLS nor the API key, and serves nothing but health.
      startupProbe:
        grpc: {port: 50052}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: {{ div $values.startupSeconds 10 }}
      readinessProbe:
        grpc: {port: 50052}
        periodSeconds: 5
        timeoutSeconds: 5
        failureThreshold: 2
      livenessProbe:
        grpc: {port: 50052, service: liveness}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 6
      lifecycle:
        preStop:
          exec: {command: [sleep, {{ quote $lingerSeconds }}]}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- $limits := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
      {{- if ($values.securityContext).privileged }}
      {{- $limits = dict }}
      {{- end }}
      securityContext: {{ include "engine.overridden" (list $limits $values.securityContext) }}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: downloads, mountPath: /downloads}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- range $values.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
        {{- if $values.tls.secretName }}
        - {name: tls, mountPath: /tls, readOnly: true}
        {{- end }}
  volumes:
    - name: cache
      {{- if $values.cache.bucket }}
      csi:
        driver: gcsfuse.csi.storage.gke.io
        volumeAttributes:
          bucketName: {{ quote $values.cache.bucket }}
          {{- /* With a file cache, reading a header would download the whole file to every host. */}}
          mountOptions: uid={{ int64 $user.runAsUser }},gid={{ int64 $user.runAsGroup }},implicit-dirs
      {{- else if $values.cache.claimName }}
      persistentVolumeClaim: {claimName: {{ quote $values.cache.claimName }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: downloads
      emptyDir: {}
    - name: shared-memory
      emptyDir: {medium: Memory}
    {{- range $values.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
    {{- with $values.tls.secretName }}
    - name: tls
      secret: {secretName: {{ quote . }}}
    {{- end }}
{{- end -}}
{{- end -}}

{{/* The same on every host, which finds its rank in the variables that LeaderWorkerSet sets. */}}
{{- define "engine.args" -}}
{{- $slice := include "engine.slice" . | fromYaml -}}
{{- $args := list "serve" .Values.model "--host=0.0.0.0" "--port=8000" "--grpc-port=50051" "--probe-port=50052" -}}
{{- $split := include "engine.split" . | fromYaml -}}
{{- $args = append $args (printf "--tensor-parallel-size=%d" (int $split.tensor)) -}}
{{- if gt (int $split.data) 1 -}}
{{- $args = append $args (printf "--data-parallel-size=%d" (int $split.data)) -}}
{{- end -}}
{{- if .Values.expertParallel -}}
{{- $args = append $args "--enable-expert-parallel" -}}
{{- end -}}
{{- $args = append $args (printf "--drain-timeout=%d" (int .Values.drainSeconds)) -}}
{{- if gt (int $slice.hosts) 1 -}}
{{- /* Then a host that lacks those variables says so, and does not start alone. */ -}}
{{- $args = append $args (printf "--num-processes=%d" (int $slice.hosts)) -}}
{{- end -}}
{{- if .Values.tls.secretName -}}
{{- $args = concat $args (list "--ssl-certfile=/tls/tls.crt" "--ssl-keyfile=/tls/tls.key") -}}
{{- end -}}
{{- range .Values.args -}}
{{- $args = append $args (ternary . (toJson .) (kindIs "string" .)) -}}
{{- end -}}
{{- range $args }}
{{- /* Kubernetes expands $(NAME), and reads $$ as $. */}}
- {{ replace "$" "$$" . | toJson }}
{{- end -}}
{{- end -}}
