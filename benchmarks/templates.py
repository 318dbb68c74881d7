"""Count, over the chat templates in the trl wheel, how often prompt plus target is the template's own rendering,
and for how many the calls are read and the results appended as the template has them.
"""

from collections import Counter, defaultdict

from tests.support import calls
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
    print("\n| Calls are read as | Templates | Families |\n|---|---|---|")
    forms = defaultdict(list)
    for name in NAMES:
        forms[calls.outcome(calls.chat_of(name))].append(name)
    for form, names in sorted(forms.items(), key=lambda item: (item[0].startswith("refused"), -len(item[1]))):
        print(f"| {form} | {len(names)} | {', '.join(dict.fromkeys(name.partition('_')[0] for name in names))} |")


if __name__ == "__main__":
    main()
