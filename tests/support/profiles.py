"""Profiles as earlier releases wrote them."""

import json

from shoal.services.recipes.profile import INDEX, save_profile


def save_version_1(profile, folder, checkpoint):
    save_profile(profile, folder, checkpoint)
    index = json.loads((folder / INDEX).read_text()) | {"format_version": 1}
    del index["needs_recheck"]
    for quality in index["quality"].values():
        del quality["flips"]
    (folder / INDEX).write_text(json.dumps(index))
