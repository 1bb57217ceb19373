import imbrex

imbrex.triton.enable()
