"""An ordinary text, model-written. Perplexities compare only on the same text, so any change needs a new name."""

NAME = "ordinary-v1"
TEXT = (
    "The town library opens at nine in the morning and closes at six, except on Sundays, when it does not open at all. "
    "Most people come to borrow books, but some come to read the newspaper, use a computer or get out of the rain. "
    "Last year the roof began to leak, and the council had to decide whether to repair the old building or to move "
    "the library to a new one near the station. After a long meeting, they voted to stay where they were.\n\n"
    "The work took four months. During that time the books were kept in the school across the road, and the children "
    "helped to carry them there in boxes. One of the teachers said that she had never seen her class so interested in "
    "reading. When the library opened again in the spring, there was a small party with tea and cake, and the mayor "
    "gave a short speech.\n\n"
    '"I was afraid that nobody would come back," the librarian told me a few weeks later. "In fact we have more '
    'visitors than we had before." I asked her why she thought that was. She said that people often do not know how '
    "much they need something until they have to live without it for a while. Then she looked at the clock, put on her "
    "coat and went to lock the front door, because it was time to go home."
)
