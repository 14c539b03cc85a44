{{- define "shoal.calibrationPod" -}}
{{- $values := .Values }}
{{- $device := ternary "cpu" (include "shoal.device" .) $values.calibration.onCpu }}
{{- $text := $values.calibration.textConfigMap -}}
metadata:
  labels:
    {{- include "shoal.selector" (list . "calibration") | nindent 4 }}
spec:
  {{- include "shoal.pod" (list . $values.decode) | nindent 2 }}
  automountServiceAccountToken: false
  # Helm makes this pod before the workers, and restarting in place keeps the GPU that it got.
  restartPolicy: OnFailure
  {{- with $values.calibration.priorityClassName }}
  priorityClassName: {{ quote . }}
  {{- end }}
  {{- if and $values.runtimeClassName (eq "cuda" $device) }}
  runtimeClassName: {{ quote $values.runtimeClassName }}
  {{- end }}
  containers:
    - name: calibration
      {{- include "shoal.image" . | nindent 6 }}
      {{- include "shoal.confined" . | nindent 6 }}
      {{- include "shoal.workerResources" (list . (dict "resources" $values.decode.resources "tensorParallel" (ternary 1 0 (eq "cuda" $device))) dict) | nindent 6 }}
      command:
        - shoal
        - calibrate
        - --controller={{ include "shoal.controllerUrl" . }}
        - --out=/var/cache/shoal/{{ include "shoal.profileName" . }}
        - --device={{ $device }}
        - --dtype={{ $values.settings.dtype | default "auto" }}
        {{- range include "shoal.calibrationFlags" . | fromJsonArray }}
        - {{ quote . }}
        {{- end }}
        {{- if $text }}
        - --text=/var/run/shoal/text
        {{- end }}
        - "--"
        - {{ include "shoal.literal" $values.model }}
      env:
        {{- $variables := include "shoal.modelVariables" . | fromYaml }}
        {{- $_ := set $variables "OMP_NUM_THREADS" (include "shoal.cores" $values.decode.resources) }}
        {{- include "shoal.env" (list . $values.decode $variables) | indent 8 }}
        {{- include "shoal.clusterSecret" . | nindent 8 }}
        {{- include "shoal.hubToken" . | nindent 8 }}
      volumeMounts:
        {{- include "shoal.scratchMounts" . | nindent 8 }}
        - {name: data, mountPath: /var/lib/shoal}
        {{- if $text }}
        - {name: text, mountPath: /var/run/shoal, readOnly: true}
        {{- end }}
  volumes:
    {{- include "shoal.scratchVolumes" . | nindent 4 }}
    {{- include "shoal.dataVolume" (list . $values.storage.shared) | nindent 4 }}
    {{- with $text }}
    - name: text
      configMap: {name: {{ quote . }}}
    {{- end }}
{{- end }}

{{- if include "shoal.calibrates" . }}
{{- $pod := include "shoal.calibrationPod" . }}
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, only replaced. One whose profile the controller has ends at once.
  name: {{ include "shoal.name" . }}-calibration-{{ sha256sum $pod | trunc 8 }}
  labels:
    {{- include "shoal.selector" (list . "calibration") | nindent 4 }}
spec:
  # To give up would delete the pod's log, and lose its GPU to a worker that waits for the profile.
  backoffLimit: 10000
  template:
    {{- $pod | nindent 4 }}
{{- end }}
