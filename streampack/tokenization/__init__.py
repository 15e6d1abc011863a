"""From texts to ids: the engines, their verification, and cutting long documents."""
