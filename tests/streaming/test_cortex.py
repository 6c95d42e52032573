"""Each C file passes its self-test on an emulated Cortex-M4. `make test-cortex` runs this."""

import os

import pytest
from stream_checks import STRICT, run
from stream_models import MAIN, built

pytestmark = pytest.mark.skipif(
    not os.environ.get("BACKTHROUGH_TEST_CORTEX"), reason="run by `make test-cortex`"
)

CORE = ["-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]

# The processor starts from a table of two words: the top of the stack, and a function that turns the FPU on.
START = """
extern void _start(void);

static void reset(void)
{
    *(volatile unsigned *)0xE000ED88 |= 0xFu << 20;
    _start();
}

__attribute__((section(".vectors"), used)) static const struct {
    unsigned stack;
    void (*reset)(void);
} vectors = {0x20400000, reset};
"""


@pytest.mark.parametrize("name", MAIN)
def test_the_self_test_passes_on_a_cortex_m4(name, tmp_path):
    source, program = built(name)[0].export(tmp_path / "model.c"), tmp_path / "model.elf"
    (tmp_path / "start.c").write_text(START)
    linking = ["--specs=rdimon.specs", "-Wl,--section-start=.vectors=0", "-lm", "-o", program]
    run(
        "arm-none-eabi-gcc",
        *STRICT,
        "-O2",
        *CORE,
        "-DMODEL_SELF_TEST",
        tmp_path / "start.c",
        source,
        *linking,
    )
    board = "qemu-system-arm", "-M", "mps2-an386", "-nographic", "-semihosting", "-kernel", program
    assert b"agree with PyTorch" in run("timeout", 60, *board, given=b"")
