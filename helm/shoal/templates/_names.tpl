{{/* Short enough for the suffixes that we and KubeRay add, and fit to name a Service. */}}
{{- define "shoal.name" -}}
{{- $name := .Release.Name | replace "." "-" }}
{{- if not (regexMatch "^([a-z].*)?shoal" $name) }}{{ $name = printf "shoal-%s" $name }}{{ end }}
{{- if gt (len $name) 36 }}
{{- $name = printf "%s%s" (trunc 30 $name) (sha256sum .Release.Name | trunc 6) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* These take a list of the root and a component. KubeRay selects on app.kubernetes.io/name. */}}
{{- define "shoal.selector" -}}
app.kubernetes.io/part-of: shoal
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "shoal.metadata" -}}
name: {{ include "shoal.name" (first .) }}-{{ last . }}
labels:
  {{- include "shoal.selector" . | nindent 2 }}
{{- end }}

{{- define "shoal.secretName" -}}
{{ .Values.existingSecret | default (printf "%s-secrets" (include "shoal.name" .)) }}
{{- end }}

{{- define "shoal.controllerUrl" -}}
http://{{ include "shoal.name" . }}-controller:8001
{{- end }}

{{- define "shoal.model" -}}
{{ .Values.model }}{{ with .Values.revision }}@{{ . }}{{ end }}
{{- end }}
