{{/* What every pod's spec has, given a list of the root and the values that place the pod. */}}
{{- define "shoal.pod" -}}
{{- $values := (first .).Values -}}
enableServiceLinks: false
securityContext: {{ toJson $values.podSecurityContext }}
{{- with $values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- range $name, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "serviceAccountName" }}
{{- if $value }}
{{ $name }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* Given a list of the root, a component and its values. The selector's labels cannot be changed. */}}
{{- define "shoal.podLabels" -}}
{{- $selector := include "shoal.selector" (slice . 0 2) | fromYaml }}
{{- merge $selector (last .).podLabels | toYaml }}
{{- end }}

{{/* The user's own volumes, or their mounts. */}}
{{- define "shoal.extra" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "shoal.image" -}}
{{- $image := .Values.image -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion | include "shoal.text") | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "shoal.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* As text, since KubeRay's CRD takes no fraction as a number. */}}
{{- define "shoal.resources" -}}
{{- $resources := deepCopy . }}
{{- range $amounts := $resources }}
{{- range $name, $amount := $amounts }}{{ $_ := set $amounts $name (include "shoal.text" $amount) }}{{ end }}
{{- end -}}
resources: {{ toJson $resources }}
{{- end }}

{{/* A worker's resources with its devices, given a list of the root, its values, and others. */}}
{{- define "shoal.workerResources" -}}
{{- $root := first . }}
{{- $devices := deepCopy (last .) }}
{{- if and (eq "cuda" (include "shoal.device" $root)) (index . 1).tensorParallel }}
{{- $_ := set $devices $root.Values.gpuResource (index . 1).tensorParallel }}
{{- end }}
{{- $resources := deepCopy (index . 1).resources }}
{{- if $devices }}{{ $resources = merge $resources (dict "limits" $devices) }}{{ end }}
{{- include "shoal.resources" $resources }}
{{- end }}

{{/* A quantity such as 500m or 2Gi, as a number. */}}
{{- define "shoal.amount" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $text := include "shoal.text" . }}
{{- mulf (regexFind "^[0-9.]+" $text) (get $units (regexFind "[a-zA-Z]+$" $text) | default 1) }}
{{- end }}

{{/* The whole cores in some resources, and at least one. */}}
{{- define "shoal.cores" -}}
{{- max 1 (include "shoal.amount" (dig "requests" "cpu" (dig "limits" "cpu" 1 .) .) | floor | int) }}
{{- end }}

{{/* Given a list of the variable's name, the Secret's, and the key. */}}
{{- define "shoal.fromSecret" -}}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ last . | quote }}}
{{- end }}

{{/* toString would write a million as 1e+06. */}}
{{- define "shoal.text" -}}
{{ ternary . (toJson .) (kindIs "string" .) }}
{{- end }}

{{/* Kubernetes would read $(NAME) in an argument or a variable as another variable. */}}
{{- define "shoal.literal" -}}
{{ include "shoal.text" . | replace "$" "$$" | quote }}
{{- end }}

{{/* Given a list of the root, the pod's values, and its variables. The user's have the last word. */}}
{{- define "shoal.env" -}}
{{- $own := dict "HOME" "/etc/shoal" "XDG_CACHE_HOME" "/var/cache/shoal" }}
{{- $given := (index . 1).env | default dict }}
{{- range $name, $value := mergeOverwrite $own (last .) (first .).Values.env $given }}
- name: {{ quote $name }}
  value: {{ include "shoal.literal" $value }}
{{- end }}
{{- end }}

{{/* Variables for a pod that opens the model. Triton compiles its kernels into the cache. */}}
{{- define "shoal.modelVariables" -}}
HF_HOME: /var/lib/shoal/models
TRITON_HOME: /var/cache/shoal
CUDA_CACHE_PATH: /var/cache/shoal/cuda
{{- end }}

{{- define "shoal.hubToken" -}}
{{- with .Values.hubToken }}
{{- if .existingSecret }}
{{- include "shoal.fromSecret" (list "HF_TOKEN" .existingSecret .key) }}
{{- else if .value }}
{{- include "shoal.fromSecret" (list "HF_TOKEN" (include "shoal.secretName" $) "hub-token") }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shoal.clusterSecret" -}}
{{ include "shoal.fromSecret" (list "SHOAL_CLUSTER_SECRET" (include "shoal.secretName" .) "cluster-secret") }}
{{- end }}

{{/* The root is read-only, so every pod gets these. */}}
{{- define "shoal.scratchMounts" -}}
- {name: tmp, mountPath: /tmp}
- {name: cache, mountPath: /var/cache/shoal}
{{- end }}

{{- define "shoal.scratchVolumes" -}}
- {name: tmp, emptyDir: {}}
- {name: cache, emptyDir: {}}
{{- end }}

{{/* Given a list of the root, and whether the pod has the claim. */}}
{{- define "shoal.dataVolume" -}}
{{- $root := first . -}}
- name: data
  {{- if last . }}
  persistentVolumeClaim:
    claimName: {{ $root.Values.storage.existingClaim | default (printf "%s-data" (include "shoal.name" $root)) | quote }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}

{{/* These two are given a map from each folder under /var/run to its Secret, if it has one. */}}
{{- define "shoal.secretMounts" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: /var/run/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "shoal.secretVolumes" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- name: {{ $folder }}
  secret: {secretName: {{ quote $secret }}}
{{- end }}
{{- end }}
{{- end }}
