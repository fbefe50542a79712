import pytest
from editor import Editor, write

SCHEMA = """
from typing import Annotated, ClassVar

from torch import Tensor
from typing_extensions import Self

import typedtd
from typedtd import TypedTensorDict, field


class Outcome(typedtd.TypedTensorDict):
    reward: Tensor
    done: Tensor


class Step(TypedTensorDict):
    limit: ClassVar[int] = 3
    obs: Annotated[Tensor, "4"]
    values_: Tensor = field(key="values", was="worth")
    next: Outcome | None = None

    def halved(self) -> Self:
        return self / 2


class Scored(Step):
    score: Tensor


class Other(TypedTensorDict):
    obs: Tensor


Steps = Annotated[Step, "time"]
"""


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """An editor in a project that is not trusted, and whose schema does harm if it is run."""
    files = {
        "src/shop/__init__.py": "from .schema import Step as Step\n",
        "src/shop/schema.py": SCHEMA + "raise SystemExit\n",
        "use.py": "",
    }
    folder = write(tmp_path_factory.mktemp("project"), files)
    with Editor(folder, tmp_path_factory.mktemp("config")) as editor:
        editor.open("use.py")
        yield editor
