"""The rows of every topic, by name."""

import damage
from rule_cases import architecture, files, packed_values, settings
from rule_cases.case import BASES, Sound

DAMAGE = files.DAMAGE | settings.DAMAGE | packed_values.DAMAGE | architecture.DAMAGE

UNTOUCHED = {name: Sound(damage.unchanged, base=name) for name in BASES}
SOUND = UNTOUCHED | files.SOUND | settings.SOUND | packed_values.SOUND | architecture.SOUND
