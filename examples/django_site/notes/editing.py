from django.db import transaction

from notes.models import Note
from notes.tasks import count_words
from soloq.contrib.django import enqueue_on_commit


@transaction.atomic
def save_note(note_id: int, text: str) -> None:
    Note.objects.update_or_create(id=note_id, defaults={"text": text})
    enqueue_on_commit(count_words, note_id)
