{{- /* What the schema cannot say, or not clearly. */ -}}
{{- $values := .Values -}}
{{- if and $values.cache.bucket $values.cache.claimName -}}
{{- fail "set cache.bucket or cache.claimName, not both" -}}
{{- end -}}
{{- range list "hubToken" "apiKey" -}}
{{- if and (get $values .).secretName (get $values .).value -}}
{{- fail (printf "set %s.secretName or %s.value, not both" . .) -}}
{{- end -}}
{{- end -}}
{{- if and $values.autoscaling.enabled (gt (int $values.autoscaling.minReplicas) (int $values.autoscaling.maxReplicas)) -}}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas" -}}
{{- end -}}
{{- if and $values.autoscaling.enabled (not $values.metrics.podMonitoring) -}}
{{- fail "autoscaling needs metrics.podMonitoring" -}}
{{- end -}}
{{- range $values.args -}}
{{- $flag := toString . | replace "_" "-" | splitList "=" | first -}}
{{- if has $flag (list "--host" "--port" "--grpc-port" "--probe-port" "--drain-timeout" "--ssl-certfile" "--ssl-keyfile" "--num-processes" "--process-id") -}}
{{- fail (printf "the chart sets %s itself, so args cannot" $flag) -}}
{{- end -}}
{{- end -}}
