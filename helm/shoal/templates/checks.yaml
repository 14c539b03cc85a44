{{- /* What the schema cannot see, since it takes several values to be wrong. */}}
{{- $values := .Values }}
{{- $settings := $values.settings }}
{{- $tenants := include "shoal.tenants" . | fromJson }}

{{- if not $values.model }}{{ fail "model: give a Hugging Face name, with --set model=NAME" }}{{ end }}
{{- if not $values.image.repository }}
{{- fail "image.repository: build and push the image, as docs/deploy.md says, and name it here" }}
{{- end }}

{{- range list "max_workers" "ttft_target_s" "tbt_target_s" }}
{{- if and $settings.autoscale (not (get $settings .)) }}
{{- fail (printf "settings.autoscale needs settings.%s" .) }}
{{- end }}
{{- end }}
{{- if and $settings.decode_model (gt (int $values.decode.tensorParallel) 1) }}
{{- fail "decode.tensorParallel: a settings.decode_model cannot be split" }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- if and $values.diskCache.volume (gt (int (get $values $role).tensorParallel) 1) }}
{{- fail (printf "%s.tensorParallel: a worker with a diskCache cannot be split" $role) }}
{{- end }}
{{- $bounds := include "shoal.bounds" (list $ $role) | fromJson }}
{{- $replicas := int (get $values $role).replicas }}
{{- if or (lt $replicas (int $bounds.least)) (gt $replicas (int $bounds.most)) }}
{{- fail (printf "%s.replicas: %d is not within the settings' bounds, %v to %v" $role $replicas $bounds.least $bounds.most) }}
{{- end }}
{{- end }}
{{- if gt (add $values.prefill.replicas $values.decode.replicas) (int ($settings.max_workers | default 2048)) }}
{{- fail "prefill.replicas and decode.replicas come to more than settings.max_workers" }}
{{- end }}

{{- /* A profile of the user's own may have any recipes. */}}
{{- $calibrated := concat (list "exact" "balanced" "fast") (include "shoal.presets" . | splitList " ") (keys ($settings.custom_recipes | default dict) | sortAlpha) }}
{{- range $settings.recipes }}
{{- if not (or $settings.profile (has . $calibrated)) }}
{{- fail (printf "settings.recipes: unknown recipe %q; choose from %s" . (join ", " $calibrated)) }}
{{- end }}
{{- end }}
{{- $asking := dict "settings" $settings }}
{{- range $name, $tier := $settings.tiers }}
{{- $_ := set $asking (printf "settings.tiers.%s" $name) ($tier | default dict) }}
{{- end }}
{{- range $where, $one := $asking }}
{{- $offered := $one.recipes | default $settings.recipes | default $calibrated }}
{{- $known := $settings.recipes | default $calibrated }}
{{- if or $settings.recipes (not $settings.profile) }}
{{- range $offered }}
{{- if not (has . $known) }}
{{- fail (printf "%s.recipes: %q is not among %s" $where . (join ", " $known)) }}
{{- end }}
{{- end }}
{{- if and $one.recipe (not (has $one.recipe (append $offered "auto"))) }}
{{- fail (printf "%s.recipe: %q is not auto or among %s" $where $one.recipe (join ", " $offered)) }}
{{- end }}
{{- end }}
{{- end }}

{{- range $name, $tenant := $tenants }}
{{- if and $tenant.tier (not (hasKey ($settings.tiers | default dict) $tenant.tier)) }}
{{- fail (printf "settings.tenants.%s.tier: there is no tier %q" $name $tenant.tier) }}
{{- end }}
{{- end }}
{{- if and (not $values.requireApiKey) (or $settings.tenants $settings.tiers) }}
{{- fail "requireApiKey is false, but settings.tenants and settings.tiers work only with keys" }}
{{- end }}
{{- if dig "default" "key_sha256" "" $tenants }}
{{- fail "settings.tenants.default.key_sha256: this tenant's key is the Secret's api-key-default" }}
{{- end }}

{{- if and (or $values.tls.clientCaSecret $values.tls.clientSecret) (not (and $values.tls.secret $values.tls.clientCaSecret $values.tls.clientSecret)) }}
{{- fail "tls.clientCaSecret and tls.clientSecret need each other, and tls.secret" }}
{{- end }}
{{- if and $values.ingress.enabled (not (or $values.ingress.host $values.ingress.grpcHost)) }}
{{- fail "ingress.enabled needs ingress.host or ingress.grpcHost" }}
{{- end }}
{{- if and $values.route.enabled (not (and $values.route.parentRefs (or $values.route.host $values.route.grpcHost))) }}
{{- fail "route.enabled needs route.parentRefs, and route.host or route.grpcHost" }}
{{- end }}
{{- if and $values.redis.passwordSecret (not $values.redis.url) }}
{{- fail "redis.passwordSecret is for your own Redis, so it needs redis.url" }}
{{- end }}
{{- if and $values.hubToken.value (or $values.existingSecret $values.hubToken.existingSecret) }}
{{- fail "hubToken.value goes in the generated Secret; with your own, use hubToken.existingSecret" }}
{{- end }}

{{- /* Only a pod is checked for this, and KubeRay makes none until it has deleted the old ones. */}}
{{- range $part := list "head" "prefill" "decode" "gateway" "redis" "loadTest" }}
{{- $resources := (get $values $part).resources }}
{{- range $name, $limit := $resources.limits }}
{{- $request := dig "requests" $name 0 $resources }}
{{- if lt (include "shoal.amount" $limit | float64) (include "shoal.amount" $request | float64) }}
{{- fail (printf "%s.resources.limits.%s: %v is less than the request, %v" $part $name $limit $request) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Helm deletes what the chart no longer makes. */}}
{{- $ours := include "shoal.name" . }}
{{- if eq $values.existingSecret (printf "%s-secrets" $ours) }}
{{- fail "existingSecret: that is the generated Secret's name; copy it under another" }}
{{- end }}
{{- if eq $values.storage.existingClaim (printf "%s-data" $ours) }}
{{- fail "storage.existingClaim: that is the generated claim's name; use another" }}
{{- end }}
