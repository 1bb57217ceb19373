"""Writes small folders of pictures for `imbrex train`."""

from PIL import Image


def save(path, brightness=128, size=(20, 14)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (brightness,) * 3).save(path)


def fill(folder, count=6):
    for name, brightness in ("chats é", 30), ("犬 dogs", 220):
        for number in range(count):
            save(
                folder / name / f"n° {number}.{['JPG', 'png', 'Jpeg'][number % 3]}",
                brightness + number,
                (9 + 7 * number, 30),
            )
    return folder
