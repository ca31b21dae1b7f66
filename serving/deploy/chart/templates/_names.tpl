{{/* LeaderWorkerSet adds two indexes and a revision hash, and the whole must fit in a label. */}}
{{- define "engine.name" -}}
{{- if or (gt (len .Release.Name) 40) (not (regexMatch "^[a-z][-a-z0-9]*$" .Release.Name)) -}}
{{- fail "the release's name must start with a letter, have no dot, and be at most 40 characters" -}}
{{- end -}}
{{- .Release.Name | quote -}}
{{- end -}}

{{/* LeaderWorkerSet makes a headless Service with its own name. */}}
{{- define "engine.service" -}}
{{- printf "%s-api" .Release.Name | quote -}}
{{- end -}}

{{- define "engine.labels" -}}
app.kubernetes.io/name: jax-engine
app.kubernetes.io/instance: {{ include "engine.name" . }}
{{- end -}}

{{- define "engine.leaders" -}}
{{ include "engine.labels" . }}
app.kubernetes.io/component: leader
{{- end -}}

{{- define "engine.slice" -}}
{{- get (.Files.Get "slices.yaml" | fromYaml) .Values.slice | toYaml -}}
{{- end -}}

{{/* Where the hosts' secret is. After `--reuse-values` there may be no `groupSecret` at all. */}}
{{- define "engine.groupSecret" -}}
{{- if (.Values.groupSecret).secretName -}}
name: {{ quote .Values.groupSecret.secretName }}
key: {{ .Values.groupSecret.key | default "secret" | quote }}
{{- else -}}
name: {{ printf "%s-group" .Release.Name | quote }}
key: secret
{{- end -}}
{{- end -}}

{{- define "engine.serviceAccount" -}}
{{- (.Values.serviceAccount).name | default .Release.Name | quote -}}
{{- end -}}

{{/* It takes a list of two dictionaries. Unlike `merge`, it lets a false or a 0 win. */}}
{{- define "engine.overridden" -}}
{{- $result := index . 0 -}}
{{- range $key, $value := index . 1 -}}
{{- $result = set $result $key $value -}}
{{- end -}}
{{- toJson $result -}}
{{- end -}}

{{/* The slice's split, as {data, tensor}. */}}
{{- define "engine.split" -}}
{{- $devices := int (include "engine.slice" . | fromYaml).devices -}}
{{- $data := .Values.dataParallelSize | default (div $devices (.Values.tensorParallelSize | default $devices)) -}}
{{- $tensor := .Values.tensorParallelSize | default (div $devices (max 1 $data)) -}}
{{- if ne (int (mul $data $tensor)) $devices -}}
{{- fail (printf "%s has %d devices, which must be dataParallelSize times tensorParallelSize" .Values.slice $devices) -}}
{{- end -}}
{{- dict "data" $data "tensor" $tensor | toYaml -}}
{{- end -}}
