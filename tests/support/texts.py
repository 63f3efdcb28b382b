SENTENCE = (
    "The quick development of streaming speech systems has changed how people talk with machines, "
    "because listeners now expect an answer to begin almost at once."
)
PARAGRAPH = (
    f"{SENTENCE} A pause of one second already feels like a broken line. "
    "So the server sends the first words while it is still working on the rest of them."
)
SHORT = "Your table is ready."
EIGHT = [
    "The morning train leaves the station before the sun is up.",
    "Please bring a warm coat, because the evening will be cold.",
    "She opened the window and listened to the rain in the garden.",
    "Our library keeps its oldest books in a room under the stairs.",
    "Would you like some more coffee before we start the meeting?",
    "The children built a small boat and carried it down to the river.",
    "He forgot his keys, so he waited outside for nearly an hour.",
    "Fresh bread and a bowl of soup make a very good lunch.",
]


def long_text(characters):
    return " ".join([PARAGRAPH] * (characters // len(PARAGRAPH) + 1))[:characters]
