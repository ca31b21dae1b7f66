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
{{- $split := include "engine.split" . | fromYaml -}}
{{- $words := list -}}
{{- range $values.args -}}
{{- $words = concat $words (toString . | replace "_" "-" | splitList "=") -}}
{{- end -}}
{{- range $place, $word := $words -}}
{{- with get (dict "--data-parallel-size" "data" "--tensor-parallel-size" "tensor" "-tp" "tensor") $word -}}
{{- if ne (slice $words (int (add1 $place)) | first | int) (int (get $split .)) -}}
{{- fail (printf "%s in args contradicts the slice's split: set %sParallelSize" $word .) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- if and ($values.serviceAccount).name ($values.serviceAccount).annotations -}}
{{- fail "serviceAccount.annotations is for the account that the chart makes, so serviceAccount.name must be empty" -}}
{{- end -}}
{{- if and ($values.inferencePool).endpointPicker $values.tls.secretName -}}
{{- fail "an InferencePool speaks plain HTTP to its pods, so tls.secretName must be empty" -}}
{{- end -}}
{{- range $values.extraVolumes -}}
{{- if has .name (list "cache" "downloads" "shared-memory" "tls") -}}
{{- fail (printf "the chart has a volume named %s, so extraVolumes cannot" .name) -}}
{{- end -}}
{{- end -}}
