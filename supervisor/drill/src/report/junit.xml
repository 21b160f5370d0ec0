<?xml version="1.0" encoding="UTF-8"?>
{#- The last case is the drill as a whole, so that what fails no single fault still shows. #}
{%- set whole_failed = problems or (not passed and not summary.failed) %}
<testsuites>
  <testsuite name="drill: {{ job }}" tests="{{ faults|length + 1 }}" failures="{{ summary.failed + (1 if whole_failed else 0) }}" skipped="{{ summary.skipped }}" errors="0" time="{{ duration_ms / 1000 }}" timestamp="{{ started_at[:19] }}">
    <properties><property name="seed" value="{{ seed }}"/></properties>
    {%- for it in faults %}
    <testcase classname="{{ job }}" name="{{ loop.index }}: {{ it.fault }}" time="{{ (it.running_ms or it.detected_ms or 0) / 1000 }}">
      {%- if it.skipped %}
      <skipped message="{{ it.skipped }}"/>
      {%- elif it.problems %}
      <failure type="{{ it.problems[0].kind }}" message="{{ it.problems[0].detail }}">
        {%- for problem in it.problems %}{{ problem.kind }}: {{ problem.detail }}
{% endfor -%}
      </failure>
      {%- endif %}
      <system-out>{{ it.outcome }}
        {%- for incident in it.incidents %}{% for line in incident.evidence %}
{{ incident.kind }}: {{ line }}
        {%- endfor %}{% endfor -%}
      </system-out>
    </testcase>
    {%- endfor %}
    <testcase classname="{{ job }}" name="between and after the faults" time="0">
      {%- if whole_failed %}
      <failure message="{{ problems[0].detail if problems else notes[0] }}">
        {%- for problem in problems %}{{ problem.kind }}: {{ problem.detail }}
{% endfor -%}
      </failure>
      {%- endif %}
    </testcase>
  </testsuite>
</testsuites>
