"""The conversations on which the selftest measures fidelity. They are model-written, and few, to suit a CPU."""

_EXCHANGES = {
    "Why does ice float?": "Water expands when it freezes, because its molecules settle into an open lattice. Ice is "
    "therefore less dense than the liquid around it, and about a tenth of it stays above the surface.",
    "Write a Python function that reverses a string.": "def reverse(text):\n    return text[::-1]\n\nThe slice goes "
    "through the string from its end to its start, one character at a time.",
    "What is 15% of 240?": "Ten percent of 240 is 24, and five percent is half of that, which is 12. Together they "
    "make 36, so 15% of 240 is 36.",
    "Suggest a quick dinner.": "Boil some pasta. Meanwhile, fry garlic in olive oil, add a tin of tomatoes and let it "
    "simmer for ten minutes. Mix the two, and finish with salt, pepper and cheese.",
    "Translate 'good morning, how are you?' into French.": "In French you would say: Bonjour, comment allez-vous ? "
    "To a friend, it is more usual to say: Salut, comment vas-tu ?",
    "My order has not arrived. What can I do?": "I am sorry to hear that. Please send me your order number, and I will "
    "find out where the parcel is. If it has been lost, we will send another one or refund you.",
    "Begin a story about a lighthouse.": "Every evening the keeper climbed the ninety steps and lit the lamp. One "
    "night in November, when she reached the top, it was already burning.",
    "How do I sleep better?": "Go to bed and get up at the same time each day. Keep the room dark and cool, avoid "
    "coffee in the afternoon, and put your phone away an hour before you sleep.",
}
CONVERSATIONS = [{"prompt": prompt, "completion": completion} for prompt, completion in _EXCHANGES.items()]
