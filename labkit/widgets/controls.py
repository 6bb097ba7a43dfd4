"""One control per setting of `Experiment`, made from the setting's own description."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from labkit.experiment import PACKED, SETTINGS, Experiment, choices_of
from labkit.measure.launch.limits import NOT_FOR_OWN_LOADERS

_SLIDERS = {"ranks": 8, "num_workers": 16, "epochs": 10, "prefetch_factor": 16, "threads": 16}


def appearance(name: str) -> dict[str, Any]:
    layout = widgets.Layout(width="310px")
    return {"description": name, "style": {"description_width": "125px"}, "layout": layout}


def control(name: str, value: Any) -> Any:
    """Return the control for one setting, of the kind that suits its values."""
    setting = SETTINGS[name]
    choices = choices_of(name)
    if name == "dataset":
        user_loader = [(Path(value).name, value)] if value.endswith(PACKED) else None
        made = widgets.Dropdown(
            options=user_loader or [*dict.fromkeys([*choices, value])],
            value=value,
            **appearance(name),
        )
    elif choices:
        made = widgets.Dropdown(
            options=list(map(str, choices)), value=str(value), **appearance(name)
        )
    elif setting.type is bool:
        made = widgets.Checkbox(value=value, **appearance(name))
    elif name in _SLIDERS:
        top = max(_SLIDERS[name], value)
        made = widgets.IntSlider(
            value=value, min=setting.metadata["least"], max=top, **appearance(name)
        )
    else:
        kinds: dict[Any, Any] = {int: widgets.IntText, float: widgets.FloatText, str: widgets.Text}
        made = kinds[setting.type](value=value, **appearance(name))
    # ipywidgets 8 renamed the attribute.
    setattr(
        made,
        "tooltip" if made.has_trait("tooltip") else "description_tooltip",
        setting.metadata["doc"],
    )
    if isinstance(made, widgets.Dropdown) and made.has_trait("description_allow_html"):
        # ipywidgets 8 drops the tooltip of a dropdown that has a description.
        made.description_allow_html = True
        made.description = f'<span title="{escape(setting.metadata["doc"])}">{name}</span>'
    made.add_class(f"labkit-{name}")
    return made


def row(children: Sequence[Any]) -> Any:
    return widgets.Box(list(children), layout=widgets.Layout(flex_flow="row wrap"))


class Controls(dict[str, Any]):
    """A widget for each setting, by its name, and a box for the path of the learner's dataset."""

    def __init__(self, experiment: Experiment) -> None:
        super().__init__({name: control(name, getattr(experiment, name)) for name in SETTINGS})
        self.own_dataset = widgets.Text(
            placeholder="path/file.py:Name", **appearance("own dataset")
        )
        if experiment.has_own_loader:  # A DataLoader brings its dataset and its sampler.
            self.own_dataset.layout.display = "none"
            for name in NOT_FOR_OWN_LOADERS:
                self[name].layout.display = "none"

    def experiment(self) -> Experiment:
        values = {name: made.value for name, made in self.items()}
        values["dataset"] = self.own_dataset.value.strip() or values["dataset"]
        return Experiment(**values)

    def view(self, shown: Sequence[str]) -> Any:
        rare = [made for name, made in self.items() if name not in shown]
        more = widgets.Accordion([row([*rare, self.own_dataset])])
        more.set_title(0, "More settings")
        more.selected_index = None
        return widgets.VBox([row([self[name] for name in shown]), more])
