"""Which cards and drivers stop a command."""

import pytest

from autokernel_ci.runtime.errors import CannotRun
from autokernel_ci.setup.driver import Gpus, check_build, find_gpus


def test_an_old_card_beside_a_new_one_is_no_obstacle():
    check_build("2.13.0", "13.0", True, Gpus(580, ((6, 1), (9, 0))))
    with pytest.raises(CannotRun, match=r"compute capability 6\.1"):
        check_build("2.13.0", "13.0", True, Gpus(580, ((6, 1),)))


def test_a_driver_too_old_to_name_its_cards_is_still_found(tmp_path, monkeypatch):
    (program := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\ncase "$1" in *compute_cap) exit 2;; esac\necho 470.82\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_gpus() == Gpus(470)
