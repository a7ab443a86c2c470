from truetune.cli.options import SettingsParser
from truetune.settings import build_settings


def settings_from_flags(arguments):
    """The settings that `truetune train` reads from these words."""
    options = SettingsParser("train", "").parse(arguments)
    return build_settings(options.file, **options.settings)
