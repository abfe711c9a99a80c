{{/* Short enough for the suffixes that Kubernetes adds to a StatefulSet's name. */}}
{{- define "shardline.name" -}}
{{- ternary .Release.Name (printf "%s-shardline" .Release.Name) (contains "shardline" .Release.Name) | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{- define "shardline.labels" -}}
app.kubernetes.io/name: shardline
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that run a router. */}}
{{- define "shardline.serverLabels" -}}
{{ include "shardline.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "shardline.workerLabels" -}}
{{ include "shardline.labels" . }}
app.kubernetes.io/component: worker
{{- end }}

{{- define "shardline.secretData" -}}
{{- $values := dict "HF_TOKEN" .Values.secrets.hfToken "API_KEY" .Values.secrets.apiKey "SHARDLINE_GROUP_SECRET" .Values.secrets.groupSecret }}
{{- range $key, $value := $values }}
{{- if $value }}
{{ $key }}: {{ $value | toString | b64enc | quote }}
{{- end }}
{{- end }}
{{- end }}

{{- define "shardline.secretName" -}}
{{- if .Values.secrets.existingSecret }}
{{- .Values.secrets.existingSecret }}
{{- else if include "shardline.secretData" . }}
{{- include "shardline.name" . }}
{{- end }}
{{- end }}

{{/* A value as the launcher should see it. Helm reads numbers as floats, and would print 2000000 as 2e+06. */}}
{{- define "shardline.text" -}}
{{- ternary . (toJson .) (kindIs "string" .) | quote }}
{{- end }}
