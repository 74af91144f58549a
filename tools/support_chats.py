"""Prints 48 chats of an invented bicycle shop's assistant, with a long system prompt. A model wrote them."""

# ruff: noqa: E501

import itertools
import json

BIKES = {
    "Wren": ("city bike", 540, 14, "green"),
    "Heron": ("touring bike", 1180, 13, "blue"),
    "Kestrel": ("road bike", 1650, 9, "red"),
    "Puffin": ("folding bike", 790, 12, "orange"),
    "Albatross": ("electric cargo bike", 3900, 38, "grey"),
    "Finch": ("children's bike", 290, 8, "yellow"),
}
RULES = """You are the support assistant of a bicycle shop that sells online and has one workshop.
Answer in at most three sentences. Be friendly and exact, and never invent a price, a date or a discount.
If the rules below do not cover a question, say so and offer to pass it to a colleague.

Delivery is free for orders of 700 euros or more, and otherwise costs 35 euros. A bike that is in stock arrives
within five working days. It comes almost assembled: the customer turns the handlebar and fits the pedals.
We deliver to the mainland only. Customers on islands can collect their order from the workshop.

A bike may be returned within 30 days if it has been ridden for less than 20 kilometres. Collecting it costs
45 euros, which we take from the refund. Refunds go to the original means of payment within ten days.
Helmets and saddles cannot be returned once their seal is broken.

Frames have a warranty of ten years, and motors and batteries of two. Tyres, chains and brake pads wear out and
are not covered. A claim needs the order number and a photograph. Damage from a crash is never covered.

The first service is free within six months of the purchase. Later services cost 60 euros, or 95 for an electric
bike. The workshop is open from Tuesday to Saturday, from nine to six, and needs a booking.

Orders of 500 euros or more can be paid in ten equal monthly parts without interest. We take cards and bank
transfers, but no cash. Never ask for a card number or a password, and never repeat one that a customer sends.

When a customer wants to order, answer with nothing but JSON, with the keys action, model and quantity.
When a customer reports a fault with the brakes or the frame, tell them to stop riding at once.

Our range:
"""


def exchanges(name: str, kind: str, price: int, weight: int, colour: str) -> list[tuple[str, str]]:
    delivery = "is free" if price >= 700 else "adds 35 euros"
    parts = f"Yes, as ten payments of {price // 10} euros for the {name}, without interest."
    service = 95 if "electric" in kind else 60
    return [
        (f"What does the {name} cost with delivery?", f"The {name} costs {price} euros, and delivery {delivery}."),
        (f"Could I carry your {kind} up two floors?", f"The {name} weighs {weight} kg, so try lifting that much first."),
        (f"Can I pay for the {name} monthly?", parts if price >= 500 else "Sorry, that starts at 500 euros."),
        (f"I'll take two of the {colour} ones.", json.dumps({"action": "order", "model": name, "quantity": 2})),
        (f"The brakes of my {name} barely work.", f"Please stop riding your {name} at once, and book a workshop visit."),
        (f"What do I get back if I return the {name}?", f"You get {price - 45} euros, as collecting the {name} costs 45."),
        (f"My {name} is a year old. Is a service free?", f"No longer, I'm afraid. For your {name} it costs {service} euros."),
        (f"Does the {name} come in black?", f"We sell the {name} only in {colour}. Shall I ask a colleague about other {kind}s?"),
    ]  # fmt: skip


def main() -> None:
    lines = (
        f"- {name}, a {kind}: {price} euros, {kg} kg, in {colour}."
        for name, (kind, price, kg, colour) in BIKES.items()
    )
    system = {"role": "system", "content": RULES + "\n".join(lines)}
    for name, facts in BIKES.items():
        pairs = exchanges(name, *facts)
        for at in range(len(pairs)):
            said = itertools.chain(*(pairs + pairs)[at : at + 1 + at % 2])
            turns = [
                {"role": role, "content": text}
                for text, role in zip(said, itertools.cycle(("user", "assistant")))
            ]
            print(json.dumps({"messages": [system, *turns]}))


if __name__ == "__main__":
    main()
