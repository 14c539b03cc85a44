{{/* The parts of a container that calls the gateway as the tenant `default`. Its env comes last. */}}
{{- define "shoal.client" -}}
{{ include "shoal.image" . }}
{{ include "shoal.confined" . }}
env:
  {{- include "shoal.env" (list . dict (dict "MPLCONFIGDIR" "/var/cache/shoal")) | indent 2 }}
  {{- if .Values.requireApiKey }}
  {{- include "shoal.fromSecret" (list "SHOAL_API_KEY" (include "shoal.secretName" .) "api-key-default") | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "shoal.clientFlags" -}}
- --host={{ include "shoal.name" . }}-gateway
- --grpc-port=50051
{{- if .Values.tls.secret }}
- --tls-ca=/var/run/ca/ca.crt
{{- end }}
{{- if .Values.tls.clientSecret }}
- --tls-client-cert=/var/run/tls/tls.crt
- --tls-client-key=/var/run/tls/tls.key
{{- end }}
{{- end }}

{{- define "shoal.clientMounts" -}}
{{ include "shoal.scratchMounts" . }}
{{- include "shoal.secretMounts" (dict "ca" .Values.tls.secret "tls" .Values.tls.clientSecret) }}
{{- end }}

{{- define "shoal.clientVolumes" -}}
{{ include "shoal.scratchVolumes" . }}
{{- include "shoal.secretVolumes" (dict "tls" .Values.tls.clientSecret) }}
{{- with .Values.tls.secret }}
- name: ca
  secret:
    secretName: {{ quote . }}
    items: [{key: ca.crt, path: ca.crt}]  # and not the gateways' key
{{- end }}
{{- end }}
