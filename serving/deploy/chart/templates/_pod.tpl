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
  annotations:
    checksum/secrets: {{ list $values.hubToken $values.apiKey | toJson | sha256sum | quote }}
    {{- if $values.cache.bucket }}
    gke-gcsfuse/volumes: "true"
    gke-gcsfuse/ephemeral-storage-limit: "0" # No limit: it stages whole weight files.
    {{- end }}
    {{- if eq $role "leader" }}
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
    prometheus.io/scheme: {{ if $values.tls.secretName }}https{{ else }}http{{ end }}
    {{- end }}
spec:
  serviceAccountName: {{ include "engine.name" . }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $lingerSeconds $values.drainSeconds 20 }}
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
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
        - {name: HF_HOME, value: /cache/huggingface}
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
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shared-memory, mountPath: /dev/shm}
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
          mountOptions: uid=10001,gid=10001,implicit-dirs,file-cache:max-size-mb:-1,file-cache:enable-parallel-downloads:true
      {{- else if $values.cache.claimName }}
      persistentVolumeClaim: {claimName: {{ quote $values.cache.claimName }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory}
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
{{- $args = append $args (printf "--tensor-parallel-size=%d" (int $slice.devices)) -}}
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
