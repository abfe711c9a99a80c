{{- /* An upgrade with --reuse-values from a release without this key has none. */}}
{{- if (.Values.inferencePool).enabled }}
{{- $picker := .Values.inferencePool.endpointPicker | default dict }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "shardline.serverLabels" . | nindent 6 }}
  targetPorts:
    - number: {{ .Values.port }}
  endpointPickerRef:
    name: {{ $picker.name | default (printf "%s-epp" (include "shardline.name" .)) | quote }}
    port:
      number: {{ $picker.port | default 9002 }}
    failureMode: {{ $picker.failureMode | default "FailOpen" }}
{{- end }}
