"""The Python side of docs/go-fleet.md: `soloq worker reviews:app`."""

import msgspec

from soloq import App, Task

app = App()


class Classify(msgspec.Struct):
    review_id: int = msgspec.field(name="ReviewID")
    text: str = msgspec.field(name="Text")


@app.handler("review:classify", payload=Classify, queue="python")
def classify(review: Classify) -> None:
    mood = "happy" if "great" in review.text else "unhappy"
    answer = Task.json("review:classified", {"review_id": review.review_id, "mood": mood})
    app.client.enqueue(answer, task_id=f"classified:{review.review_id}", if_duplicate="return")
