from django.tasks import task

from notes.models import Note
from soloq import Unique
from soloq.contrib.django import with_options


@with_options(unique=Unique.latest(by="note_id"), max_retry=5)
@task(queue_name="search")
def count_words(note_id: int) -> None:
    note = Note.objects.get(id=note_id)
    Note.objects.filter(id=note_id).update(words=len(note.text.split()))


@task
async def count_notes() -> int:
    return await Note.objects.acount()
