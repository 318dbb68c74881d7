"""Count, over the chat templates in the trl wheel, how often prompt plus target is the template's own rendering."""

from collections import Counter

from tests.support.templates import CONVERSATIONS, NAMES, chat_for, outcome


def main() -> None:
    counts = {kind: Counter[str]() for kind in CONVERSATIONS}
    for name in NAMES:
        chat = chat_for(name)
        for kind, count in counts.items():
            count[outcome(chat, kind)] += 1
    print(
        f"{len(NAMES)} templates\n\n| Conversation | Equal | Differs, and the run says why | Refused by the template |"
    )
    print("|---|---|---|---|")
    for kind, count in counts.items():
        print(f"| {kind.capitalize()} | {count['equal']} | {count['said']} | {count['refused']} |")


if __name__ == "__main__":
    main()
