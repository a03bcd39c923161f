"""Write a Jinja chat template in Go's template language, as Ollama runs it.

Jinja is not translated. Made-up chats show what it writes between the texts of each two roles, and whether it trims
them. A kind of chat that such a table cannot describe makes the Go template fail, with the reason.
"""

import dataclasses
import re
from collections.abc import Sequence

from shardtune.data.template import Template, TemplateFailure

_TALKS = [["user"], ["user", "assistant", "user"], ["user", "assistant", "user", "assistant", "user"]]
_WITH_SYSTEM = [["system", *talk] for talk in _TALKS]
_WITH_LATER_SYSTEM = [["user", "assistant", "system", *talk] for talk in _TALKS]
_CUT = [["assistant", *talk] for talk in _TALKS]  # Ollama drops the oldest turns of a chat that outgrows its context
_CUT_WITH_SYSTEM = [["system", *chat] for chat in _CUT]
_TEXT = "Zq{0} \"é'<&\n\n\\{0}qZ"  # which shows any escaping
_THOUGHT = "<think>\nZqthought\n</think>\n\n"
# Go's templates can neither trim nor subtract. `len (slice . 1)` is the place of the last byte.
_TRIM = r"""{{- define "trim" }}
{{- if not . }}
{{- else if eq (slice . 0 1) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 1) }}
{{- else if eq (slice . (len (slice . 1))) " " "\n" "\t" "\r" }}{{ template "trim" (slice . 0 (len (slice . 1))) }}
{{- else }}{{ . }}{{ end }}
{{- end }}"""
# By these tags Ollama takes the reasoning out of a reply, so that the next prompt lacks it, as in training.
_SPLIT_REASONING = "{{- if false }}<think>{{ .Thinking }}</think>{{ end }}"


@dataclasses.dataclass(frozen=True)
class Joint:
    """What a template writes before a message's text, and whether it trims that."""

    before: str
    trims: bool = False


Joints = dict[tuple[str, str], Joint]  # by the earlier role, or "start", and the later one, or "end"


def learn_joints(template: Template) -> Joints:
    """Return the table for each kind of chat that it describes exactly. It is empty if plain chats are not one."""
    joints = _extend({}, template, _TALKS)
    if joints:
        for chats in (_WITH_SYSTEM, _WITH_LATER_SYSTEM, _CUT, _CUT_WITH_SYSTEM):
            joints = _extend(joints, template, chats)
    return joints


def _extend(joints: Joints, template: Template, chats: Sequence[list[str]]) -> Joints:
    """Add the joints of all these chats, or of none."""
    extended = dict(joints)
    for roles in chats:
        found = _find_joints(template, roles)
        if not found or any(extended.setdefault(pair, joint) != joint for pair, joint in found):
            return joints
    return extended


def _find_joints(template: Template, roles: list[str]) -> list[tuple[tuple[str, str], Joint]]:
    texts = [_TEXT.format(number) for number in range(len(roles))]
    prompt = _render(template, roles, texts)
    pieces = re.split(f"({'|'.join(map(re.escape, texts))})", prompt)
    if pieces[1::2] != texts:
        return []
    trims = []
    for text in texts:
        padded = f"\n {text} \n"
        other = _render(template, roles, [padded if each == text else each for each in texts])
        if other not in (prompt, prompt.replace(text, padded)):
            return []
        trims.append(other == prompt)
    pairs = zip(["start", *roles], [*roles, "end"], strict=True)
    return list(zip(pairs, map(Joint, pieces[::2], [*trims, False]), strict=True))


def _render(template: Template, roles: list[str], texts: list[str]) -> str:
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    try:
        return template.render(messages, prompt=True)
    except TemplateFailure:
        return ""


def follow_reasoning(template: Template) -> tuple[bool, bool]:
    """Return whether an earlier reply loses its <think> block, and whether that or keeping it is all that happens."""
    bare, prompt = (_render(template, _TALKS[1], ["Zq0", reply, "Zq2"]) for reply in ("Zq1", f"{_THOUGHT}Zq1"))
    return "Zqthought" not in prompt, prompt in (bare, bare.replace("Zq1", f"{_THOUGHT}Zq1"))


def spell_template(joints: Joints, splits_reasoning: bool) -> str:
    lines = [_TRIM] if any(joint.trims for joint in joints.values()) else []
    lines += ['{{- $last := "start" }}', "{{- range .Messages }}", '{{- $roles := print $last " " .Role }}']
    if splits_reasoning:
        lines.append(_SPLIT_REASONING)
    lines.append("{{- if or .ToolCalls .Images }}" + spell_refusal("this Modelfile takes no tool calls or images"))
    for (last, role), joint in joints.items():
        if role != "end":
            text = '{{ template "trim" .Content }}' if joint.trims else "{{ .Content }}"
            lines.append(f'{{{{- else if eq $roles "{last} {role}" }}}}{_spell_text(joint.before)}{text}')
            lines.append("{{- $last = .Role }}")
    wrong_order = spell_refusal("this Modelfile takes no such order of roles")
    lines.append('{{- else if ne .Role "assistant" }}' + wrong_order)  # a cut chat's first reply is left out
    lines += ["{{- end }}", "{{- end }}"]
    lines.append('{{- if eq $last "user" }}' + _spell_text(joints["user", "end"].before))
    lines.append('{{- else if ne $last "assistant" }}' + wrong_order + "{{ end }}")  # a begun reply goes on
    return "\n".join(lines)


def spell_refusal(reason: str) -> str:
    """Go's templates cannot raise an error, but one that calls a missing template fails with its name."""
    return f'{{{{ template "{reason}" . }}}}'


def _spell_text(text: str) -> str:
    """Return a Go string, on one line and with no bare quote. Ollama drops from a Modelfile what it cannot print."""
    escapes = {"\n": r"\n", '"': r"\"", "\\": r"\\"}
    escaped = re.sub(r'["\\]|[^ -~]', lambda match: escapes.get(match[0], f"\\U{ord(match[0]):08x}"), text)
    return f'{{{{ "{escaped}" }}}}'
