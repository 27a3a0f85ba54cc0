import re

import pytest

from daemon.errors import FundusdError
from daemon.settings import read_settings


def test_init_template_with_examples_off_or_on_loads(create_empty_site):
    site = create_empty_site()
    with pytest.raises(FundusdError, match="already"):
        site.run_command("init")
    site.config_path.unlink()
    site.run_command("init", "--archive", '/srv/"eyes" ö\\')
    assert str(site.settings.archive.path) == '/srv/"eyes" ö\\'
    site.config_path.write_text(re.sub(r"^#(?=\S)", "", site.config_path.read_text(), flags=re.MULTILINE))
    assert read_settings(site.config_path).monitoring.mail.host == "mail.example.org"
