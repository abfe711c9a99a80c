{{- $data := include "shardline.secretData" . }}
{{- if $data }}
{{- if .Values.secrets.existingSecret }}
{{- fail "secrets.existingSecret replaces the other values under secrets; give one or the other" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "shardline.name" . }}
  labels:
    {{- include "shardline.labels" . | nindent 4 }}
data:
  {{- $data | trim | nindent 2 }}
{{- end }}
