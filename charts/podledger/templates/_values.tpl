{{/*
Checks .Values against files/value-rules.yaml, and rewrites each value in the one form that the templates and the
server expect. Every template that reads a value includes this first. The schema checks only the keys, because its
refusals cannot give a cause or an example.
*/}}
{{- define "podledger.settleValues" -}}
{{- if not (hasKey . "areValuesSettled") }}
  {{- $_ := set . "areValuesSettled" true }}
  {{- $faults := list }}
  {{- /* Paths come in sorted order, so a map is settled before the values in it. */}}
  {{- range $path, $rule := .Files.Get "files/value-rules.yaml" | fromYaml }}
    {{- $parent := $.Values }}
    {{- $keys := splitList "." $path }}
    {{- range initial $keys }}{{ $parent = index $parent . }}{{ end }}
    {{- $typed := index $parent (last $keys) }}
    {{- $default := get $rule "default" | deepCopy }}
    {{- $reading := dict "rule" $rule "typed" (kindIs "invalid" $typed | ternary $default $typed) }}
    {{- include "podledger.read" $reading }}
    {{- if not (hasKey $reading "value") }}
      {{- $why := get $reading "cause" | default (printf "It must be %s." $rule.wants) }}
      {{- $example := hasKey $rule "example" | ternary (get $rule "example") $default | toRawJson }}
      {{- $faults = printf "%s cannot be %s. %s Example: %s" $path (toRawJson $reading.typed | abbrev 80) $why $example | append $faults }}
      {{- $_ := set $reading "value" $default }}
    {{- end }}
    {{- $_ := set $parent (last $keys) $reading.value }}
  {{- end }}
  {{- with $faults }}{{ fail (printf "\n%s" (join "\n" .)) }}{{ end }}
{{- end }}
{{- end }}

{{/* Each reader takes a map of `rule`, `typed` and its `text`. It adds `value` if it accepts, and may add `cause` if not. */}}
{{- define "podledger.read" -}}
{{- $_ := set . "text" (kindIs "string" .typed | ternary (toString .typed | trim) (toRawJson .typed)) }}
{{- include (print "podledger.read." .rule.kind) . }}
{{- if and (get .rule "optional") (not .text) }}{{ $_ := set . "value" (eq .rule.kind "list" | ternary list "") }}{{ end }}
{{- end }}

{{- define "podledger.read.choice" -}}
{{- range .rule.of }}
  {{- if eq (lower .) (lower $.text) }}{{ $_ := set $ "value" . }}{{ end }}
{{- end }}
{{- end }}

{{- define "podledger.read.switch" -}}
{{- $isOn := has (lower .text) (list "true" "yes" "on" "1") }}
{{- if or $isOn (has (lower .text) (list "false" "no" "off" "0")) }}{{ $_ := set . "value" $isOn }}{{ end }}
{{- end }}

{{- define "podledger.read.number" -}}
{{- if regexMatch "^[0-9]{1,9}$" .text }}
  {{- $number := atoi .text }}
  {{- if and (ge $number (int .rule.least)) (le $number (int .rule.most)) }}{{ $_ := set . "value" $number }}{{ end }}
{{- end }}
{{- end }}

{{/* YAML reads 1.10 as 1.1 and `no` as false, and rounds long numbers. What was typed is then lost, so those are refused. */}}
{{- define "podledger.read.text" -}}
{{- $isIntact := or (kindIs "string" .typed) (kindIs "int64" .typed) (regexMatch "^[0-9]{1,15}$" .text) }}
{{- if and $isIntact (regexMatch (printf "^(%s)$" .rule.pattern) .text) }}{{ $_ := set . "value" .text }}{{ end }}
{{- end }}

{{/* Kubernetes' names are lower case, so another case can only mean the same object. */}}
{{- define "podledger.read.name" -}}
{{- include "podledger.read.text" (set . "text" (lower .text)) }}
{{- end }}

{{- define "podledger.read.url" -}}
{{- $scheme := regexFind "^[A-Za-z]*" .text }}
{{- include "podledger.read.text" (set . "text" (trimPrefix $scheme .text | print (lower $scheme))) }}
{{- end }}

{{/* The units are those of the server's own flags. */}}
{{- define "podledger.read.duration" -}}
{{- $millisecondsIn := dict
  "ms msec millis" 1 "s sec secs second seconds" 1000 "m min mins minute minutes" 60000 "h hr hrs hour hours" 3600000
  "d day days" 86400000 "w wk wks week weeks" 604800000 "month months" 2630016000 "y yr yrs year years" 31557600000 }}
{{- $term := `([0-9]{1,20}(\.[0-9]{1,20})?|\.[0-9]{1,20})\s*[A-Za-z]+` }}
{{- if regexMatch (printf `^(%s\s*)+$` $term) .text }}
  {{- $total := 0.0 }}
  {{- $isClear := true }}
  {{- $previous := "" }}
  {{- range regexFindAll $term .text -1 }}
    {{- $number := regexFind "[0-9.]+" . }}
    {{- $unit := regexFind "[A-Za-z]+" . }}
    {{- $factor := 0 }}
    {{- range $names, $milliseconds := $millisecondsIn }}
      {{- if has (lower $unit) (splitList " " $names) }}{{ $factor = $milliseconds }}{{ end }}
    {{- end }}
    {{- if and (eq $unit "M") (not (hasPrefix "h" $previous)) }}
      {{- $factor = 0 }}
      {{- $_ := set $ "cause" (printf "A capital M could mean minutes or months: write %smin or %smonths." $number $number) }}
    {{- end }}
    {{- $isClear = and $isClear (gt $factor 0) }}
    {{- $total = mulf $number $factor | addf $total }}
    {{- $previous = lower $unit }}
  {{- end }}
  {{- if and $isClear (ge $total (float64 .rule.leastMs)) (le $total 3155760000000.0) }}
    {{- /* One whole number and a short unit, which Prometheus can read too. */}}
    {{- $total = int64 (round $total 0) }}
    {{- range $unit := list (list "ms" 1) (list "s" 1000) (list "m" 60000) (list "h" 3600000) (list "d" 86400000) }}
      {{- if eq (mod $total (last $unit)) 0 }}{{ $_ := set $ "value" (print (div $total (last $unit)) (first $unit)) }}{{ end }}
    {{- end }}
    {{- if regexMatch "^[1-9][0-9]*(ms|s|m|h|d)$" .text }}{{ $_ := set . "value" .text }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "podledger.read.size" -}}
{{- if regexMatch `^([0-9]{1,20}(\.[0-9]{1,20})?|\.[0-9]{1,20})\s*(?i:[kmgt]i?b?)$` .text }}
  {{- $bytesIn := dict "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 }}
  {{- $bytes := mulf (regexFind "[0-9.]+" .text) (lower .text | regexFind "[kmgt]i?" | get $bytesIn) }}
  {{- if and (ge $bytes 1e3) (le $bytes (mulf 1000 $bytesIn.ti)) }}{{ $_ := set . "value" (nospace .text) }}{{ end }}
{{- end }}
{{- end }}

{{/* `--set` makes a string of `a` and of `[]`, and a list with one empty string of `{}`. All are taken as lists. */}}
{{- define "podledger.read.list" -}}
{{- $items := kindIs "slice" .typed | ternary .typed (list .typed) }}
{{- if kindIs "string" .typed }}{{ $items = trimAll "[]" .text | splitList "," }}{{ end }}
{{- $values := list }}
{{- $isValid := true }}
{{- range $item := $items }}
  {{- $reading := dict "rule" $.rule.item "typed" $item }}
  {{- include "podledger.read" $reading }}
  {{- if hasKey $reading "value" }}{{ $values = append $values $reading.value }}
  {{- else if and $reading.text (not (kindIs "invalid" $item)) }}{{ $isValid = false }}{{ end }}
{{- end }}
{{- if and $isValid (or $values (get .rule "optional")) }}{{ $_ := set . "value" $values }}{{ end }}
{{- end }}

{{/* What is inside these three is Kubernetes' own, and the API server checks it. */}}
{{- define "podledger.read.map" -}}
{{- if kindIs "map" .typed }}{{ $_ := set . "value" .typed }}{{ end }}
{{- end }}

{{- define "podledger.read.maps" -}}
{{- if kindIs "slice" .typed }}
  {{- $_ := set . "value" .typed }}
  {{- range $item := .typed }}{{ if not (kindIs "map" $item) }}{{ $_ := unset $ "value" }}{{ end }}{{ end }}
{{- end }}
{{- end }}

{{- define "podledger.read.strings" -}}
{{- if kindIs "map" .typed }}
  {{- $strings := dict }}
  {{- $_ := set . "value" $strings }}
  {{- range $key, $item := .typed }}
    {{- if kindIs "string" $item }}{{ $_ := set $strings $key $item }}
    {{- else if regexMatch "^(true|false|[0-9]{1,15})$" (toJson $item) }}{{ $_ := set $strings $key (toJson $item) }}
    {{- else if not (kindIs "invalid" $item) }}{{ $_ := unset $ "value" }}{{ end }}
  {{- end }}
{{- end }}
{{- end }}
