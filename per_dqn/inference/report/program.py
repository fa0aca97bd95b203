"""Trees as the text of a Python function, which `evaluate` takes as a rule.

The report measures this very text. The user's words enter it only as identifiers or through `repr`,
so a name can't become code.
"""

import keyword
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from per_dqn.envs.actions import Actions, Parts
from per_dqn.envs.masks import mask_rows
from per_dqn.inference.report.names import Feature, Features, Part
from per_dqn.inference.report.tree import Input, Node, Split, splits_of

_RESERVED = "obs mask tree np float int min abs now history legal wanted first_legal"
_FIRST_LEGAL = '''def first_legal(wishes, mask{start}):
    """The first wish that the mask allows, or else the legal choice nearest to the first wish."""
    legal = [choice for choice, allowed in enumerate(mask{start}) if allowed]
    for wish in wishes:
        if wish in legal:
            return wish
    return min(legal, key=lambda choice: abs(choice - wishes[0]))

'''


class MaskForm(NamedTuple):
    flat: str  # An expression that makes one row of the environment's `mask`.
    is_by_part: bool  # Rather than over the combinations of the parts.

    @classmethod
    def of(cls, mask: Any, actions: Actions) -> "MaskForm":
        is_by_part = not isinstance(actions, Parts) or actions.flat_mask(mask)[1]
        if len(set(map(np.shape, mask_rows(mask)))) == 1:
            return cls("mask" if np.ndim(mask) == 1 else "np.ravel(mask)", is_by_part)
        return cls(f"np.concatenate([{', '.join(_rows(mask, 'mask'))}], axis=None)", is_by_part)


def rule_from(text: str) -> Any:
    names: dict[str, Any] = {}
    exec(text, names)
    return names["tree"]


def program(
    trees: Sequence[Node],
    features: Features,
    parts: Sequence[Part],
    shape: tuple[int, ...],
    mask: MaskForm | None,
) -> str:
    """`shape` is the action's."""
    taken = set(_RESERVED.split())
    used = sorted({split.input for tree in trees for split in splits_of(tree)})
    inputs, body = _readings(used, features, taken)
    is_by_part, is_single = bool(mask and mask.is_by_part), not shape and len(parts) == 1
    starts = any(part.low for part in parts)
    if mask and mask.flat != "mask":
        body.append(f"mask = {mask.flat}")
    outputs, first = [], 0
    for tree, part in zip(trees, parts, strict=True):
        outputs.append(output := _identifier(part.name, taken))
        own_mask = "mask" if len(parts) == 1 else f"mask[{first}:{first + part.choices}]"
        own_mask += f", {part.low}" * starts
        first += part.choices if is_by_part else 0
        lead = "return" if is_single else f"{output} ="
        body += [""] * bool(body) + [f"# {part.name!r}"] * (output != part.name and len(parts) > 1)
        body += _branches(tree, inputs, part, lead, own_mask if is_by_part else "")
    action = f"[{', '.join(outputs)}]"
    if mask and not is_by_part:
        counts, lows = tuple(part.choices for part in parts), [int(part.low) for part in parts]
        body += [
            "",
            "# The legal combination that is nearest to the wanted one.",
            f"legal = np.argwhere(np.reshape(mask, {counts}))" + f" + {lows}" * starts,
            f"wanted = {action}",
        ]
        action = "legal[abs(legal - wanted).sum(axis=1).argmin()]"
    if not is_single:
        body.append(
            f"return {action}" if len(shape) == 1 else f"return np.reshape({action}, {shape})"
        )

    remembers = any(each.ago for each in used)
    lines = ["import numpy as np\n"] if any("np." in line for line in body) else []
    lines += ["history = []  # Newest first.\n"] * remembers
    lines += [""] * bool(lines) + [_FIRST_LEGAL.format(start=", lowest" * starts)] * is_by_part
    lines += [f"def tree(obs{', mask' * bool(mask)}):", *(f"    {x}".rstrip() for x in body)]
    lines += ["\n\ntree.reset = history.clear  # Call it when an episode begins."] * remembers
    return "\n".join(lines) + "\n"


def _readings(
    used: Sequence[Input], features: Features, taken: set[str]
) -> tuple[dict[Input, str], list[str]]:
    """Each input's variable, and the lines that set them."""
    names, lines = {}, []
    for number in sorted({each.feature for each in used}):
        feature = features[number]
        name = names[Input(number)] = _identifier(feature.name, taken)
        value = _element(feature, feature.leaf in features.irregular)
        comment = "" if feature.name in (name, value) else f"  # {feature.name!r}"
        comment += f"  # {dict(enumerate(feature.labels))!r}" * bool(feature.labels)
        lines.append(f"{name} = float({value}){comment}")
    if earlier := [each for each in used if each.ago]:
        kept, depth = sorted({each.feature for each in earlier}), max(x.ago for x in earlier)
        lines.append(f"now = [{', '.join(names[Input(number)] for number in kept)}]")
        lines.append(f"history[:] = [now, *(history or [now] * {depth})][:{depth + 1}]")
        for each in earlier:
            now, then = (
                names[Input(each.feature)],
                f"history[{each.ago}][{kept.index(each.feature)}]",
            )
            steps = f"{each.ago}_step{'s' * (each.ago > 1)}"
            words = f"{now}_change_in_{steps}" if each.is_change else f"{now}_{steps}_ago"
            names[each] = _identifier(words, taken)
            lines.append(f"{names[each]} = {f'{now} - ' * each.is_change}{then}")
    return names, lines


def _branches(
    node: Node, inputs: dict[Input, str], part: Part, lead: str, mask: str, word: str = "if"
) -> Iterator[str]:
    if not isinstance(node, Split):
        value = f"first_legal({node}, {mask})" if mask else repr(node[0])
        if part.values:
            value = f"{part.values!r}[{value}]" if mask else repr(part.values[node[0]])
        labels = ", or else ".join(repr(part.label(each)) for each in node)
        yield f"{lead} {value}" + f"  # {labels}" * bool(part.labels and labels != repr(value))
        return
    yield f"{word} {inputs[node.input]} <= {repr(node.threshold).removesuffix('.0')}:"
    yield from (f"    {line}" for line in _branches(node.at_most, inputs, part, lead, mask))
    if isinstance(node.above, Split):
        yield from _branches(node.above, inputs, part, lead, mask, "elif")
    else:
        yield "else:"
        yield from (f"    {line}" for line in _branches(node.above, inputs, part, lead, mask))


def _element(feature: Feature, is_irregular: bool) -> str:
    if is_irregular:
        place = np.ravel_multi_index(feature.place, feature.shape) if feature.shape else 0
        return f"np.ravel({feature.leaf})[{place}]"
    return feature.leaf + "".join(f"[{index}]" for index in feature.place)


def _identifier(name: str, taken: set[str]) -> str:
    """A new one, as near to the name as Python allows."""
    letters = (c if f"_{c}".isidentifier() else "_" for c in unicodedata.normalize("NFKC", name))
    word = re.sub("_+", "_", "".join(letters)).strip("_")[:60]
    word = unicodedata.normalize("NFKC", word if word.isidentifier() else f"x{word}")
    while word in taken or keyword.iskeyword(word):
        word += "_"
    taken.add(word)
    return word


def _rows(mask: Any, expression: str) -> list[str]:
    if mask_rows(mask)[0] is mask:
        return [expression]
    return [row for i, part in enumerate(mask) for row in _rows(part, f"{expression}[{i}]")]
