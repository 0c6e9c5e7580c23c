"""Sample texts."""

ARABIC = "على قدر أهل العزم تأتي العزائم\nوتأتي على قدر الكرام المكارم\n"  # al-Mutanabbi
FRENCH = "Le café est prêt, où êtes-vous ?\nDéjà là.\n"
PROSE = (
    "The dog ran to the river, and the river ran to the sea.\n"
    "It's 1,024 steps there; the dog doesn't mind.  The cat does.\n\n"
    f"{FRENCH}{ARABIC}The end 🙂\n"
)


def join_documents(*documents):
    return "".join(document + "<|endoftext|>" for document in documents)
