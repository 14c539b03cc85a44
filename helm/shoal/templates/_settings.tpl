{{/* The controller's settings file. JSON, because toYaml writes a million as 1e+06. */}}
{{- define "shoal.settings" -}}
{{- $values := .Values }}
{{- $own := dict "version" 1 "model" (include "shoal.model" .) "host" "0.0.0.0" "http_port" 8001 }}
{{- $_ := set $own "redis" ($values.redis.url | default (printf "redis://%s-redis:6380" (include "shoal.name" .))) }}
{{- $_ = set $own "device" (include "shoal.device" .) }}
{{- $_ = set $own "tenants" (include "shoal.tenants" . | fromJson) }}
{{- if not $values.requireApiKey }}{{ $_ = set $own "allow_no_keys" true }}{{ end }}
{{- /* Where workers follow the pods, leaving the numbers out lets them change with no restart. */}}
{{- $most := ternary 1024 1 (eq true ($values.settings.autoscale | default false)) }}
{{- $_ = set $own "prefill" (min $values.prefill.replicas $most) }}
{{- $_ = set $own "decode" (min $values.decode.replicas $most) }}
{{- $_ = set $own "prefill_tp" (int $values.prefill.tensorParallel) }}
{{- $_ = set $own "decode_tp" (int $values.decode.tensorParallel) }}
{{- if include "shoal.calibrates" . }}
{{- $_ = set $own "profile" (printf "/var/lib/shoal/profiles/%s" (include "shoal.profileName" .)) }}
{{- end }}
{{- if $values.diskCache.volume }}{{ $_ = set $own "disk_cache" "/var/lib/shoal-prefixes" }}{{ end }}
{{- $all := mergeOverwrite (deepCopy $values.settings) $own }}
{{- if not $all.tenants }}{{ $_ = unset $all "tenants" }}{{ end }}
{{- toPrettyJson $all }}
{{- end }}

{{/* It leaves out the keys, which the controller reads again as it runs. */}}
{{- define "shoal.settingsChecksum" -}}
{{ omit (include "shoal.settings" . | fromJson) "tenants" "admin_key_sha256" | toJson | sha256sum }}
{{- end }}

{{/* A duration such as 30, 500ms or 1m30s, as a number. */}}
{{- define "shoal.seconds" -}}
{{- $units := dict "ms" 1e-3 "m" 60 "min" 60 "h" 3600 }}
{{- $sum := 0.0 }}
{{- range regexFindAll "[0-9.]+ ?[a-z]*" (ternary (toString .) (printf "%f" (float64 .)) (kindIs "string" .)) -1 }}
{{- $sum = addf $sum (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .) | default 1)) }}
{{- end }}
{{- $sum }}
{{- end }}

{{- define "shoal.device" -}}
{{ ternary "cpu" "cuda" (eq "cpu" (.Values.settings.device | default "")) }}
{{- end }}

{{- define "shoal.tenants" -}}
{{- $tenants := dict }}
{{- if .Values.requireApiKey }}{{ $_ := set $tenants "default" dict }}{{ end }}
{{- range $name, $tenant := .Values.settings.tenants }}
{{- $_ := set $tenants $name ($tenant | default dict) }}
{{- end }}
{{- toJson $tenants }}
{{- end }}

{{/* Empty if no profile is needed, or the user has one. */}}
{{- define "shoal.calibrates" -}}
{{- $settings := .Values.settings }}
{{- if and .Values.prefill.replicas (not $settings.profile) (ne "exact" (join "," $settings.recipes)) }}yes{{ end }}
{{- end }}

{{- define "shoal.presets" -}}
ridgefill ridgefill-published pop speed adept mixquant mixquant-fp8 mixquant-int8 flashprefill minference prune sharp sharp-spread
{{- end }}

{{/* For the length that is served, and the presets and splits that the settings name. */}}
{{- define "shoal.calibrationFlags" -}}
{{- $settings := .Values.settings }}
{{- $named := append ($settings.recipes | default list) $settings.recipe }}
{{- range $settings.tiers }}
{{- $tier := . | default dict }}
{{- $named = concat $named (list $tier.recipe) ($tier.recipes | default list) }}
{{- end }}
{{- $layers := list }}
{{- range $settings.custom_recipes }}
{{- $own := . | default dict }}
{{- $named = append $named $own.base }}
{{- $layers = concat $layers (list $own.split) ($own.exits | default list) }}
{{- end }}
{{- $tokens := .Values.calibration.maxContext | default $settings.max_context | int }}
{{- $flags := list (printf "--max-context=%v" ($tokens | default "model")) }}
{{- range include "shoal.presets" . | splitList " " }}
{{- if has . $named }}{{ $flags = append $flags (printf "--add=%s" .) }}{{ end }}
{{- end }}
{{- range compact $layers | uniq }}{{ $flags = append $flags (printf "--split=%d" (int .)) }}{{ end }}
{{- if .Values.calibration.thorough }}{{ $flags = append $flags "--thorough" }}{{ end }}
{{- toJson $flags }}
{{- end }}

{{- define "shoal.profileName" -}}
{{ list (include "shoal.model" .) (include "shoal.calibrationFlags" .) .Values.calibration.textConfigMap .Values.calibration.revision | toJson | sha256sum | trunc 12 }}
{{- end }}

{{/* The least and the most replicas, given a list of the root and a role. */}}
{{- define "shoal.bounds" -}}
{{- $settings := (first .).Values.settings }}
{{- $role := last . }}
{{- $least := ternary 1 0 (eq $role "decode") }}
{{- $most := min (get $settings (printf "max_%s" $role) | default 1024) ($settings.max_workers | default 1024) }}
{{- if $settings.autoscale }}
{{- $least = get $settings (printf "min_%s" $role) | default 1 }}
{{- if not (get (first .).Values $role).replicas }}{{ $least = 0 }}{{ $most = 0 }}{{ end }}
{{- end }}
{{- toJson (dict "least" $least "most" $most) }}
{{- end }}
