{{- $hosts := int (include "engine.slice" . | fromYaml).hosts -}}
{{- if and (gt $hosts 1) (not (.Values.groupSecret).secretName) }}
{{- $source := include "engine.groupSecret" . | fromYaml }}
{{- /* An upgrade keeps the secret, because the pods of a group may start on either side of it. */}}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace $source.name).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ quote $source.name }}
  labels: {{- include "engine.labels" . | nindent 4 }}
data:
  {{ $source.key }}: {{ get $earlier $source.key | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
