"""What the tests of every op share: references, a derivative checker, devices and array kinds."""
