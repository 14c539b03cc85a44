{{- $own := .Values.monitoring }}
{{- $name := include "shoal.name" . }}
{{- /* In the two files, {SCOPE stands for the labels that pick out this release's gateways. */}}
{{- $scope := printf `{namespace="%s",service="%s-gateway"` .Release.Namespace $name }}
{{- if $own.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "shoal.metadata" (list . "metrics") | nindent 2 }}
    {{- range $label, $value := $own.labels }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "shoal.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- with .Values.tls.secret }}
      scheme: https
      tlsConfig:
        serverName: {{ $name }}-gateway
        ca:
          secret: {name: {{ quote . }}, key: ca.crt}
      {{- end }}
{{- end }}

{{- if $own.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "shoal.metadata" (list . "alerts") | nindent 2 }}
    {{- range $label, $value := $own.labels }}
    {{ quote $label }}: {{ quote $value }}
    {{- end }}
spec:
  groups:
    - name: {{ $name }}
      rules:
        {{- range .Files.Get "files/alerts.yaml" | replace "{SCOPE" $scope | fromYamlArray }}
        {{- if or (not .above) (get $.Values.settings .above) }}
        {{- $expr := .expr }}
        {{- with .above }}{{ $expr = printf "%s > %v" $expr (get $.Values.settings . | include "shoal.seconds") }}{{ end }}
        {{- if and .fixed (not $.Values.settings.autoscale) }}
        {{- $expr = .fixed | replace "PREFILL" (toJson $.Values.prefill.replicas) | replace "DECODE" (toJson $.Values.decode.replicas) }}
        {{- end }}
        - alert: {{ .alert }}
          expr: {{ quote $expr }}
          for: {{ .for }}
          labels: {severity: {{ .severity }}, namespace: {{ quote $.Release.Namespace }}, service: {{ $name }}-gateway}
          annotations: {summary: {{ quote .summary }}}
        {{- end }}
        {{- end }}
{{- end }}

{{- if $own.dashboard }}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" }}
{{- $panels := list }}
{{- range $index, $panel := .Files.Get "files/dashboard.yaml" | replace "{SCOPE" $scope | fromYamlArray }}
{{- $targets := list }}
{{- range $legend, $query := .series }}
{{- $targets = append $targets (dict "refId" (printf "q%d" (len $targets)) "expr" $query "legendFormat" $legend) }}
{{- end }}
{{- $panels = append $panels (dict
  "id" (add1 $index) "type" "timeseries" "title" .title "datasource" $source "targets" $targets
  "gridPos" (dict "w" 8 "h" 8 "x" (mul 8 (mod $index 3)) "y" (mul 8 (div $index 3)))
  "fieldConfig" (dict "defaults" (dict "unit" .unit "min" 0) "overrides" list)
) }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "shoal.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  {{ .Release.Namespace }}-{{ $name }}.json: |
    {{- dict
      "uid" (printf "%s/%s" .Release.Namespace $name | sha256sum | trunc 16)
      "title" (printf "Shoal: %s/%s" .Release.Namespace .Release.Name)
      "schemaVersion" 39 "refresh" "30s" "time" (dict "from" "now-3h" "to" "now") "panels" $panels
      "templating" (dict "list" (list (dict "name" "datasource" "type" "datasource" "query" "prometheus")))
    | toPrettyJson | nindent 4 }}
{{- end }}
