"""How the extension module finds its libraries."""

import re
import shutil

import pytest

from meshfuse import _core


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_the_module_takes_the_libstdcxx_that_its_interpreter_names(command, tmp_path):
    """Conda's interpreter names its own in an RPATH, and its PyTorch needs that newer one."""

    def library_of(file):
        listing = command("ldd", file, without=["LD_LIBRARY_PATH"])
        return re.search(r"libstdc\+\+\.so\.6 => (\S+)", listing).group(1)

    own = shutil.copy(library_of(_core.__file__), tmp_path)
    (tmp_path / "main.c").write_text("int main(void) { return 0; }\n")
    options = f"-Wl,--disable-new-dtags,-rpath,{tmp_path},--no-as-needed,--allow-shlib-undefined"
    command("cc", "main.c", options, _core.__file__, "-o", "interpreter", cwd=tmp_path)
    assert library_of(tmp_path / "interpreter") == own
