"""Tells folders that are splits from folders that are classes."""

from dataclasses import replace

from nearfab.core.errors import BadInput
from nearfab.data.folders import Folder
from nearfab.data.parts import ROLES, role_of, words

_FILLERS = {"set", "data", "dataset", "images", "image", "imgs", "img", "files"}


def split_folders(folder: Folder, classes: tuple[str, ...]) -> dict[str, Folder]:
    """The folder of each split, or nothing if the subfolders are classes, as `classes` may say.

    For <class>/train and <class>/test, each is a folder of classes that exists only here.
    """
    named = {role: [sub for sub in folder.folders if role_of(sub.name) == role] for role in ROLES}
    named = {role: subs for role, subs in named.items() if subs}
    pictured = folder.pictured
    if inner := _splits_inside_classes(folder, pictured):
        return inner
    if not named or any(sub.name in classes for subs in named.values() for sub in subs):
        return {}
    others = [sub for sub in pictured if not role_of(sub.name)]
    repeated = next((subs for subs in named.values() if len(subs) > 1), None)
    if "train" not in named and (others or len(named) == 1):
        return {}
    if (others or repeated) and all(sub.is_class for sub in named.get("train", [])):
        return {}  # bus and train, or freight_train and passenger_train
    if repeated:
        raise _doubt(folder, repeated[0], f"as {repeated[1].name} is named too")
    if others and len(named) == 1:
        raise _doubt(folder, named["train"][0], f"with {others[0].name} left out")
    splits = {role: subs[0] for role, subs in named.items()}
    subjects = {_subject(sub.name) for sub in splits.values()} - {()}
    if len(subjects) > 1 and all(sub.is_class for sub in splits.values()):
        first, second, *_ = splits.values()  # freight_train and pregnancy_test
        raise _doubt(folder, first, f"with {second.name} as another")
    return splits


def _subject(name: str) -> tuple[str, ...]:
    return tuple(word for word in words(name) if not (role_of(word) or word in _FILLERS))


def _splits_inside_classes(folder: Folder, classes: list[Folder]) -> dict[str, Folder]:
    def is_split(each: Folder) -> bool:
        roles = {role_of(sub.name) for sub in each.pictured if sub.is_class}
        return "train" in roles and len(roles - {None}) > 1

    if len(classes) < 2 or not any(map(is_split, classes)):
        return {}
    if all(role_of(each.name) for each in classes) and not all(map(is_split, classes)):
        return {}
    found: dict[str, list[Folder]] = {}
    for each in classes:
        loose = each.images[:1] + [sub.path for sub in each.pictured if not role_of(sub.name)]
        if loose and any(role_of(other.name) == "train" for other in classes):
            return {}  # train/ and test/, with classes such as "test tube" and "train"
        if loose:
            raise BadInput(
                f"The classes in {folder.path} have train and test folders, but {loose[0]} is in "
                "neither. Move it into one, or rename those folders if they are not splits."
            )
        for sub in each.pictured:
            found.setdefault(role_of(sub.name) or "", []).append(replace(sub, name=each.name))
    return {
        role: Folder(folder.path, role, folders=subs, of_classes=True)
        for role, subs in found.items()
    }


def _doubt(folder: Folder, sub: Folder, consequence: str) -> BadInput:
    names = ", ".join(f'"{each.name}"' for each in folder.pictured[:8])
    return BadInput(
        f"{sub.path} may be the {role_of(sub.name)} split ({consequence}), or a class beside the "
        "other folders. If it is the split, pass it as --data, or name the others val and test. "
        f"If it is a class, set data.classes=[{names}]."
    )
